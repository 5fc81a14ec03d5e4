"""Asking a server whether it has our plugin. A server without it would ignore a skill and answer anyway."""

import os
from dataclasses import fields, replace
from pathlib import Path

import openai

from agentmem_compilers.models.settings import EngineInfo, ModelSettings
from agentmem_stores.errors import ModelError, first_line

_PROTOCOL, _TIMEOUT_SECONDS = 1, 30
_FIELDS = [field.name for field in fields(EngineInfo) if field.name != "url"]


def new_client(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=url, api_key=os.environ.get("OPENAI_API_KEY") or "none")


def failure(url: str, error: Exception) -> ModelError:
    """Wrap a client's error, and hide the API key, which some servers repeat in their messages."""
    message, key = first_line(error), os.environ.get("OPENAI_API_KEY")
    return ModelError(f"{url.rpartition('@')[2]} failed: {message.replace(key, '***') if key else message}")


def shake_hands(url: str) -> EngineInfo | None:
    """Ask the server about itself. Returns None if it answers, but not as our plugin does."""
    try:
        with new_client(url) as client:
            about = client.with_options(max_retries=0, timeout=_TIMEOUT_SECONDS).get("/agentmem", cast_to=object)
    except (openai.APIConnectionError, openai.AuthenticationError) as error:
        raise failure(url, error) from error
    except (openai.APIError, ValueError):
        return None
    if not isinstance(about, dict) or "protocol" not in about:
        return None
    if about["protocol"] != _PROTOCOL or not about.keys() >= set(_FIELDS):
        raise ModelError(f"the server's agentmem-vllm speaks protocol {about['protocol']}, not {_PROTOCOL}; upgrade")
    about["names"] = tuple(about["names"])
    return EngineInfo(url, **{name: about[name] for name in _FIELDS})


def on_engine(models: ModelSettings, engine: EngineInfo) -> ModelSettings:
    """The settings for answering on this server.

    If --model is only the server's name for the model, it is dropped, so that the artifacts name the local files.
    """
    is_alias = models.model in engine.names and not Path(models.model or "").is_dir()
    model = None if is_alias else models.model
    return replace(models, model=model, base_url=None, text_only=False, device="cpu", engine=engine)
