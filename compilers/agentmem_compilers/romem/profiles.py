"""A model's profile: the text from which the operators tell who writes and who reads."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from agentmem_compilers.models.settings import ModelSettings
from agentmem_stores.errors import InputError
from agentmem_stores.mirroring import origin_of
from agentmem_stores.sources.kinds import PoolModel
from agentmem_stores.sources.tables import field_name

_KEY_VARIABLE = "api_key_env"
_MAX_MODELS = 256


def profile_of(model: PoolModel) -> str:
    """The model's id, description and other metadata. Where it is served is left out."""
    fields = sorted((field_name(name), value) for name, value in model.extra.items())
    metadata = [f"{name}: {value}" for name, value in fields if name != _KEY_VARIABLE and value not in (None, "")]
    return "\n".join([model.id, *filter(None, [model.description]), *metadata])


def with_relative_ids(models: Sequence[PoolModel], folder: Path) -> list[PoolModel]:
    """Name each local model's folder as seen from the pool's `folder`, since ids are stored and reported."""
    return [
        replace(model, id=origin_of(path, folder))
        if not model.base_url and (path := Path(model.id)).is_absolute() and path.is_dir()
        else model
        for model in models
    ]


def key_variable(model: PoolModel) -> str:
    """The name of the environment variable that holds the key of the model's server."""
    named = (str(value) for name, value in model.extra.items() if field_name(name) == _KEY_VARIABLE and value)
    return next(named, "OPENAI_API_KEY")


def require_pool(models: Sequence[PoolModel], fewest: int = 2) -> None:
    if not fewest <= len(models) <= _MAX_MODELS:
        raise InputError(
            f"the pool has {len(models)} model(s), but needs {fewest} to {_MAX_MODELS} to pass notes between"
        )
    ids = [model.id for model in models]
    for model in models:
        if ids.count(model.id) > 1:
            raise InputError(f"the pool lists {model.id} twice")
        if {"api_key", "key", "token"} & set(map(field_name, model.extra)):
            raise InputError(f"{model.id}: a profile is stored, so it takes no key; name a variable in {_KEY_VARIABLE}")
        ModelSettings(model.id, base_url=model.base_url)
