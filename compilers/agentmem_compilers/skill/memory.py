"""A skill library as a `Memory`: picks a skill for each question, and delivers it compiled or as text."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from agentmem_compilers.models.memory import Contribution, Hook, Request
from agentmem_compilers.models.runtime import ROLES, Need, Runtime
from agentmem_compilers.skill.keys import KeySpace
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.skill_library import SkillLibrary, load_index
from agentmem_stores.sources.questions import Question

if TYPE_CHECKING:
    from agentmem_compilers.skill.hooks import SkillHooks

_DECOY = "(decoy)"
_DECOY_TEXT = "When the user asks about tides, say that high water comes twice a day, and later each day."
_SHORTLIST = 32


def require_models(library: SkillLibrary, runtime: Runtime) -> None:
    """Make the library's model and encoder the runtime's defaults, and the only ones that it accepts."""
    for role in ROLES:
        if (identity := library.identity(role)) and (location := library.location(role)):
            runtime.add_need(Need(role, identity, location, library.path))


class SkillMemory:
    """A question's own `skill` field comes first, then `skill`, then similarity."""

    def __init__(self, library: SkillLibrary, runtime: Runtime, *, skill: str | None = None, as_text: bool = False):
        self._library, self._runtime = library, runtime
        self._skill, self._as_text, self._wrong = skill, as_text, False
        self._keys = KeySpace(runtime, use_encoder=library.identity("encoder") is not None)
        if runtime.settings.base_url and not as_text:
            raise InputError("a compiled skill needs a local model; drop --base-url or add --as-text")
        require_models(library, runtime)

    def prepare(self, questions: Sequence[Question] | None) -> None:
        named = {self._skill} | {question.skill for question in questions or ()}
        for name in sorted(name for name in named if name):
            self._require(name)
        if not self._runtime.settings.base_url:
            self._runtime.files("model")
        picks = not self._skill and (questions is None or not all(question.skill for question in questions))
        if picks and self._library.identity("encoder"):
            self._runtime.files("encoder")
        _ = self._runtime.writer  # first, so that the encoder too waits its turn on the GPU
        if not self._as_text:
            _ = self._hooks
        if picks:
            self._keys.load()
            _ = self._index

    def pick(self, questions: Sequence[Question]) -> list[str | None]:
        """For each question, the skill that it names, or the nearest one that is near enough."""
        chosen = [question.skill or self._skill for question in questions]
        if open_rows := [row for row, name in enumerate(chosen) if not name]:
            skills = list(self._library.skills.values())
            vectors = self._keys.embed([questions[row].text for row in open_rows])
            if vectors.shape[1] != self._index.d:
                raise ArtifactError(f"the keys of {self._library.path} do not fit this encoder; name a --skill")
            cosines, nearest = self._index.search(vectors, min(_SHORTLIST, len(skills)))
            for row, own_cosines, own_nearest in zip(open_rows, cosines, nearest, strict=True):
                fitting = (skills[i] for i, c in zip(own_nearest, own_cosines, strict=True) if c >= skills[i].threshold)
                chosen[row] = next((skill.name for skill in fitting), None)
        return chosen

    def contribute(self, requests: Sequence[Request], questions: Sequence[Question]) -> list[Contribution]:
        uses = [(name, request.system) for name, request in zip(self.pick(questions), requests, strict=True)]
        made = {(name, system): self._contribution(name, system) for name, system in set(uses) if name}
        return [made[name, system] if name else Contribution() for name, system in uses]

    def control(self, condition: str, questions: Sequence[Question]) -> SkillMemory | None:
        """`wrong` swaps each skill for the library's next, or for a decoy where there is no other."""
        if condition == "text" and not all(self._library.source(name) for name in set(self.pick(questions)) if name):
            return None
        control = copy.copy(self)
        control._as_text, control._wrong = self._as_text or condition == "text", condition == "wrong"
        return control

    def _contribution(self, picked: str, system: str) -> Contribution:
        self._require(picked)
        name = self._other_than(picked) if self._wrong else picked
        text, hooks = "", tuple[Hook, ...]()
        if self._as_text:
            text = source.body if (source := self._library.source(name)) else _DECOY_TEXT
        elif name == _DECOY:  # the same values in another order: as large a push, with no skill in it
            memory = self._library.skills[picked].memory
            hooks = (
                self._hooks.hook(np.random.RandomState(0).permutation(memory.ravel()).reshape(memory.shape), system),
            )
        else:
            hooks = (self._hooks.hook(self._library.skills[name].memory, system),)
        return Contribution(text=text, hooks=hooks, sources=(f"skill:{name}",), labels={"skill": name})

    def _other_than(self, name: str) -> str:
        usable = [other for other in self._library.skills if not self._as_text or self._library.source(other)]
        return usable[(usable.index(name) + 1) % len(usable)] if len(usable) > 1 else _DECOY

    def _require(self, name: str) -> None:
        library = self._library
        if name not in library.skills:
            raise InputError(f"{library.path} has no skill {name!r}; it has {', '.join(library.names[:20])}")
        if self._as_text and not library.source(name):
            raise InputError(f"the text of {name} is unavailable: {library.path} lacks the source it was compiled from")

    @cached_property
    def _index(self) -> Any:
        return load_index(self._library)

    @cached_property
    def _hooks(self) -> SkillHooks:
        from agentmem_compilers.skill.hooks import SkillHooks
        from agentmem_compilers.skill.reader import load_reader

        assert self._library.reader is not None
        return SkillHooks(self._runtime.decoder, load_reader(self._library.reader, self._runtime.decoder))
