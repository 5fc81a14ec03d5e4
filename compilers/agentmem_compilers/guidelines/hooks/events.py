"""Answering a hook: giving lessons at a session's start or on a prompt, and adding its transcript at its end."""

import json
import shlex
import subprocess
import sys
import tempfile
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from agentmem_compilers.guidelines.options import DEFAULT_BUDGET, DeliveryOptions, Hold, Redact, require_patterns
from agentmem_compilers.jobs.flags import Flag, as_name, as_texts
from agentmem_compilers.jobs.options import CommonOptions
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.models.tokens import estimate_tokens
from agentmem_compilers.progress import silent
from agentmem_stores.atomic import make_private_folder
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.errors import InputError, first_line
from agentmem_stores.sources.text import read_text

START = "SessionStart"
PROMPT = "UserPromptSubmit"
END = "SessionEnd"

_FAILURES = "hook-failures.txt"
_MOST_TOKENS = 2000  # Claude Code shows only a preview of a hook's text beyond 10,000 characters


@dataclass(frozen=True, kw_only=True)
class Hook(CommonOptions):
    guidelines: Annotated[Path, Flag("The guideline store to read and add to.", "STORE")]
    budget: Annotated[int, Flag("Most tokens of guidelines.", "TOKENS", within=(0, _MOST_TOKENS))] = DEFAULT_BUDGET
    redact: Redact = None
    hold: Hold = False
    wait: Annotated[bool, Flag("Add a transcript before returning, and not in the background.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_patterns(self.redact)

    @property
    def store(self) -> Path:
        return self.guidelines.absolute()

    @property
    def program(self) -> list[str]:
        """The start of every command line for this store. With -P, no module of the agent's project is imported."""
        return [sys.executable, "-P", "-m", "agentmem_cli", "hook", f"--guidelines={self.store}"]

    @property
    def command_line(self) -> list[str]:
        flags = [f"--redact={pattern}" for pattern in as_texts(self.redact)]
        flags += [f"--budget={self.budget}"] if self.budget != DEFAULT_BUDGET else []
        flags += [f"--encoder={self._encoder}"] if self._encoder else []
        return [*self.program, *flags, *(["--hold"] if self.hold else [])]

    @property
    def _encoder(self) -> str | None:
        name = as_name(self.encoder)
        return str(Path(name).absolute()) if name and Path(name).is_dir() else name

    def answer(self, given: bytes) -> dict[str, Any]:
        """Return what the hook prints. Whatever goes wrong is told to the user, and never stops the agent."""
        try:
            event = _event_of(given)
            if event["hook_event_name"] == END:
                self._end(event, given)
            return self._lessons(event) if event["hook_event_name"] in (START, PROMPT) else {}
        except Exception as error:
            return {"systemMessage": f"agentmem: {first_line(error)}"}

    def _lessons(self, event: dict[str, Any]) -> dict[str, Any]:
        name, answer, messages = event["hook_event_name"], dict[str, Any](), list[str]()
        text, held = self._delivered(event) if (self.store / DATABASE).exists() else ("", 0)
        if text:
            answer["hookSpecificOutput"] = {"hookEventName": name, "additionalContext": text}
        if held and event.get("source") == "startup":
            messages.append(f"{held:,} lesson(s) wait for `agentmem review {shlex.quote(str(self.store))} --pending`")
        if (path := self.store / _FAILURES).exists():
            *earlier, last = read_text(path).splitlines() or [""]
            messages.append(f"agentmem could not add {len(earlier) + 1} session(s). The last was {last}")
            path.unlink(missing_ok=True)
        return answer | {"systemMessage": "\n".join(messages)} if messages else answer

    def _delivered(self, event: dict[str, Any]) -> tuple[str, int]:
        """Return the lessons' text, and how many others wait for review.

        A session has no task yet, so it gets the best lessons that fit its repository. That loads no model.
        """
        from agentmem_compilers.guidelines.delivery.deliverer import Deliverer

        prompt = str(event.get("prompt") or "").strip()
        delivery = DeliveryOptions(select="cosine" if prompt else "all", budget=self.budget)
        store, repo = self.store, Path(event.get("cwd") or ".").absolute()
        # A folder in the agent's project must not pass for the encoder.
        with Runtime(ModelSettings(encoder=self._encoder)) as runtime, chdir(store):
            deliverer = Deliverer.open(store, runtime, estimate_tokens, None, repo)
            return deliverer.deliver([prompt], delivery)[0].text, len(deliverer.playbook.held)

    def _end(self, event: dict[str, Any], given: bytes) -> None:
        """An agent gives this hook only a second or so, so the work goes to a process that outlives it."""
        if not (named := event.get("transcript_path")) or not (transcript := Path(named)).is_file():
            return  # a session that ends before its first turn has none
        if self.wait:
            return self._add(transcript)
        with tempfile.TemporaryFile() as stdin:
            stdin.write(given)
            stdin.seek(0)
            quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            subprocess.Popen([*self.command_line, "--wait"], stdin=stdin, start_new_session=True, **quiet)

    def _add(self, transcript: Path) -> None:
        """Nobody reads this process's output, so a failure is kept for the next session's start."""
        from agentmem_compilers.guidelines.job import ExtractGuidelines

        # Claude Code keeps a session's sub-agents in a folder that is named after it.
        logs = [transcript, *sorted(transcript.with_suffix("").glob("subagents/*.jsonl"))]
        try:
            ExtractGuidelines(logs, out=self.store, no_model=True, redact=self.redact, hold=self.hold).make(silent)
        except Exception as error:
            make_private_folder(self.store)
            with (self.store / _FAILURES).open("a", encoding="utf-8", errors="replace") as failures:
                failures.write(f"{transcript.stem}, because: {first_line(error)}\n")
            raise


def _event_of(given: bytes) -> dict[str, Any]:
    try:
        event = json.loads(given)
    except (ValueError, RecursionError):
        event = None
    if not (isinstance(event, dict) and isinstance(event.get("hook_event_name"), str)):
        raise InputError("expected a hook's JSON on stdin, with its hook_event_name")
    return event
