"""The plugin's part of --additional-config, and the models that it is checked against."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from .errors import InputError, ModelError
from .identity import fingerprint_weights

_READER_FILE = "reader.safetensors"
_READER_FORMAT = 1
_LIMITS = {"slots": 1024, "skills": 16}


@dataclass(frozen=True)
class Settings:
    """A request may bring up to `skills` memories of up to `slots` slots, all compiled for the reader `reader_id`."""

    reader_path: Path
    reader_id: str
    width: int
    memory_width: int
    slots: int = 24
    skills: int = 2


def settings_of(vllm_config: Any) -> Settings | None:
    """Returns None if the server was started without a library, and so takes no compiled skill."""
    extra = vllm_config.additional_config
    given = extra.get("agentmem") if isinstance(extra, dict) else None
    return None if given is None else _parsed(json.dumps(given))


def served_fingerprint(vllm_config: Any) -> str | None:
    """The fingerprint of the served weights, or None if they are not safetensors files on this machine."""
    return _fingerprint(vllm_config.model_config.model, vllm_config.model_config.revision)


@cache
def _parsed(text: str) -> Settings:
    given = json.loads(text)
    options = {"library": given} if isinstance(given, str) else given
    if not isinstance(options, dict) or not isinstance(library := options.pop("library", None), str):
        raise InputError('agentmem: give --additional-config \'{"agentmem": "LIBRARY"}\'')
    for name, value in options.items():
        if type(value) is not int or not 0 < value <= _LIMITS.get(name, 0):
            raise InputError(
                f"agentmem: {name} cannot be {value!r}; the options and their highest values are {_LIMITS}"
            )
    path = Path(library, _READER_FILE)
    try:
        with safe_open(path, "pt") as file:
            manifest = json.loads(file.metadata()["agentmem"])
            if manifest["kind"] != "skill-reader" or manifest["format"] > _READER_FORMAT:
                raise InputError(f"agentmem: {path} is not a reader that this release knows; upgrade agentmem-vllm")
            layer = file.keys()[0].partition(".")[0]
            widths = [file.get_slice(f"{layer}.{part}").get_shape()[0] for part in ("query", "key")]
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"agentmem: {library} is not a skill library, or {path} is damaged") from error
    return Settings(path, manifest["id"], *widths, **options)


@cache
def _fingerprint(model: str, revision: str | None) -> str | None:
    from huggingface_hub import hf_hub_download

    try:
        folder = Path(model)
        if not folder.is_dir():
            folder = Path(hf_hub_download(model, "config.json", revision=revision, local_files_only=True)).parent
        return fingerprint_weights(folder)
    except (OSError, ValueError, ModelError):
        return None
