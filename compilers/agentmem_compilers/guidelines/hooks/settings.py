"""Putting our hook into a coding agent's settings, and taking it out, beside whatever else they hold."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

from agentmem_compilers.guidelines.hooks.events import END, PROMPT, START, Hook
from agentmem_stores.errors import InputError
from agentmem_stores.sources.text import read_text

# For each agent: the variable that moves its folder, that folder's usual place, and the file with its hooks.
_PLACES = {
    "claude": ("CLAUDE_CONFIG_DIR", "~/.claude", "settings.json"),
    "codex": ("CODEX_HOME", "~/.codex", "hooks.json"),
}
AGENTS = tuple(_PLACES)
_SECONDS = {START: 10, PROMPT: 30, END: 3}  # Codex allows no more at the end


def settings_path(agent: str) -> Path:
    variable, usual, name = _PLACES[agent]
    return Path(os.environ.get(variable) or usual).expanduser() / name


def read_settings(path: Path) -> dict[str, Any]:
    text = read_text(path) if path.exists() else ""
    try:
        settings = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON, so it was left as it is: {error}") from error
    hooks = settings.get("hooks", {}) if isinstance(settings, dict) else None
    if not isinstance(hooks, dict) or not all(isinstance(hooks.get(event, []), list) for event in _SECONDS):
        raise InputError(f"{path} does not have a list of hooks for each event, so it was left as it is")
    return dict(settings)


def with_hook(settings: dict[str, Any], hook: Hook, *, each_prompt: bool) -> dict[str, Any]:
    """Any earlier hook of ours for the same store is replaced."""
    hooks = without_hook(settings, hook).get("hooks", {})
    for event in (PROMPT if each_prompt else START, END):
        handler = {"type": "command", "command": shlex.join(hook.command_line), "timeout": _SECONDS[event]}
        hooks[event] = [*hooks.get(event, []), {"hooks": [handler]}]
    return settings | {"hooks": hooks}


def without_hook(settings: dict[str, Any], hook: Hook) -> dict[str, Any]:
    """Ours is known by all of its command line but the interpreter, which an upgrade may move."""
    mark, hooks = f" {shlex.join(hook.program[1:])} ", dict(settings.get("hooks", {}))

    def is_ours(handler: object) -> bool:
        return isinstance(handler, dict) and mark in f"{handler.get('command')} "

    def without(group: Any) -> list[Any]:
        handlers = group.get("hooks") if isinstance(group, dict) else None
        if not isinstance(handlers, list) or not any(map(is_ours, handlers)):
            return [group]
        others = [handler for handler in handlers if not is_ours(handler)]
        return [group | {"hooks": others}] if others else []

    for event in filter(hooks.get, _SECONDS):
        hooks[event] = [kept for group in hooks[event] for kept in without(group)]
        if not hooks[event]:
            del hooks[event]
    return settings | {"hooks": hooks} if "hooks" in settings else settings
