"""agentmem hook"""

import json
import sys
from dataclasses import dataclass
from typing import Annotated

from agentmem_cli.console import emit, emit_json, say
from agentmem_cli.options import Output
from agentmem_compilers.guidelines.hooks.events import Hook
from agentmem_compilers.guidelines.hooks.settings import AGENTS, read_settings, settings_path, with_hook, without_hook
from agentmem_compilers.jobs.flags import Flag, Options
from agentmem_stores.errors import InputError

EXAMPLE = "agentmem hook --guidelines ~/rules --install claude\nagentmem hook --guidelines ~/rules --settings"
USUAL = ("--guidelines", "--install", "--uninstall", "--settings")


@dataclass(frozen=True, kw_only=True)
class Setup(Options):
    install: Annotated[str | None, Flag("Add the hook to claude's or codex's settings.", "AGENT", choices=AGENTS)] = (
        None
    )
    uninstall: Annotated[str | None, Flag("Take it out of them.", "AGENT", choices=AGENTS)] = None
    settings: Annotated[bool, Flag("Print the settings, which suit both agents.")] = False
    each_prompt: Annotated[bool, Flag("Set it up to pick lessons for each prompt, which loads the encoder.")] = False


def command(*, hook: Hook, setup: Setup, output: Output) -> None:
    """With none of --install, --uninstall and --settings, it answers the event on stdin."""
    if sum(map(bool, (setup.install, setup.uninstall, setup.settings))) > 1:
        raise InputError("give only one of --install, --uninstall and --settings")
    if agent := setup.install or setup.uninstall:
        _change_settings(agent, hook, setup, output)
    elif setup.settings:
        emit(json.dumps(with_hook({}, hook, each_prompt=setup.each_prompt), indent=2))
    elif sys.stdin.isatty():
        raise InputError("give --install, --uninstall or --settings, or a hook's JSON on stdin")
    elif answer := hook.answer(sys.stdin.buffer.read()):
        emit_json(answer)


def _change_settings(agent: str, hook: Hook, setup: Setup, output: Output) -> None:
    from agentmem_compilers.guidelines.delivery.export import write_export
    from agentmem_stores.guidelines.database import open_or_empty

    before = read_settings(path := settings_path(agent))
    if setup.install:
        open_or_empty(hook.store).connection.close()  # a wrong path fails now, and not in every session
    after = with_hook(before, hook, each_prompt=setup.each_prompt) if setup.install else without_hook(before, hook)
    if after != before:
        write_export({path: (json.dumps(after, indent=2, ensure_ascii=False) + "\n").encode()})
    if output.json:
        emit_json({"path": path, "changed": after != before})
        return
    emit(f"{path}: {'unchanged' if after == before else 'hook installed' if setup.install else 'hook removed'}")
    if setup.install == "codex" and after != before and not output.quiet:
        say("Codex runs a new hook only once you have trusted it, under /hooks")
