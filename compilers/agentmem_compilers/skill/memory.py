"""A skill library as a `Memory`: picks skills for each question, and delivers them compiled or as text."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from agentmem_compilers.models.memory import Contribution, Hook, Request, shrinkable
from agentmem_compilers.models.runtime import ROLES, Need, Runtime
from agentmem_compilers.skill.keys import KeySpace
from agentmem_compilers.skill.lookup import Lookup
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.skill_library import SkillLibrary, load_index
from agentmem_stores.sources.questions import Question

if TYPE_CHECKING:
    from agentmem_compilers.skill.hooks import SkillHooks
    from agentmem_compilers.skill.reader import Reader

_DECOY = "(decoy)"
_DECOY_TEXT = "When the user asks about tides, say that high water comes twice a day, and later each day."
_SHORTLIST, _QUESTION_TOKENS = 32, 64


def require_models(library: SkillLibrary, runtime: Runtime) -> None:
    """Make the library's model and encoder the runtime's defaults, and the only ones that it accepts."""
    for role in ROLES:
        if (identity := library.identity(role)) and (location := library.location(role)):
            runtime.add_need(Need(role, identity, location, library.path))


class SkillMemory:
    """A question's own `skill` field comes first, then `skill`, then similarity. Either may name several, with commas.

    Similarity picks up to `most`. Skills that are always on come on top of these.
    """

    def __init__(
        self, library: SkillLibrary, runtime: Runtime, *, skill: str | None = None, as_text: bool = False, most: int = 1
    ):
        self._library, self._runtime = library, runtime
        self._skill, self._as_text, self._most, self._wrong = skill, as_text, most, False
        self._keys = KeySpace(runtime, use_encoder=library.identity("encoder") is not None)
        self._always = [name for name, own in library.skills.items() if own.is_always_on]
        self._full_texts = cache(lambda name: source.full_text if (source := library.source(name)) else None)
        self._slots: list[SkillHooks] = []
        self._lookups: dict[str, Lookup] = {}
        if not runtime.settings.is_local and not as_text:
            cause = "--base-url and --context-only" if runtime.settings.text_only else "--base-url"
            raise InputError(f"a compiled skill needs a local model; drop {cause} or add --as-text")
        require_models(library, runtime)

    def prepare(self, questions: Sequence[Question] | None) -> None:
        named = {name for own in (self._skill, *(own.skill for own in questions or ())) for name in _names(own)}
        for name in sorted({*named, *self._always}):
            self._require(name)
        if self._runtime.settings.is_local:
            self._runtime.files("model")
        picks = not self._skill and (questions is None or not all(question.skill for question in questions))
        embeds = picks or bool(self._library.texts and not self._as_text)
        if embeds and self._library.identity("encoder"):
            self._runtime.files("encoder")
        self._runtime.load_writer()
        if not self._as_text:
            _ = self._reader
        if embeds:
            self._keys.load()
        if picks:
            _ = self._index

    def pick(self, questions: Sequence[Question]) -> list[str | None]:
        """For each question, the first of its skills."""
        return [next(iter(names), None) for names in self.pick_all(questions)]

    def pick_all(self, questions: Sequence[Question]) -> list[list[str]]:
        """For each question, the skills that it names, or else those that fit its user turns, the latest turn first."""
        named = [_names(question.skill or self._skill) for question in questions]
        fitting = self._fitting(
            [t for own, names in zip(questions, named, strict=True) if not names for t in own.user_turns]
        )
        chosen = []
        for question, names in zip(questions, named, strict=True):
            found = (name for turn in reversed(question.user_turns) for name in fitting[turn])
            chosen.append(list(dict.fromkeys([*(names or list(dict.fromkeys(found))[: self._most]), *self._always])))
        return chosen

    def contribute(self, requests: Sequence[Request], questions: Sequence[Question]) -> list[Contribution]:
        picked = self.pick_all(questions)
        given = [self._others_than(names) if self._wrong else names for names in picked]
        found = self._look_up(given, questions)
        hook, contributions = cache(self._hook), []
        for request, rights, names, passages in zip(requests, picked, given, found, strict=True):
            for name in rights:
                self._require(name)
            uses = [] if self._as_text else enumerate(zip(names, rights, strict=True))
            hooks = tuple(hook(slot, name, right, request.system) for slot, (name, right) in uses)
            contributions.append(shrinkable(partial(self._contribution, names, hooks), passages))
        return contributions

    def _contribution(
        self, names: list[str], hooks: tuple[Hook, ...], passages: Sequence[tuple[str, str]]
    ) -> Contribution:
        return Contribution(
            text="\n\n".join(filter(None, map(self._instruction, names))),
            context="\n\n".join(text for _, text in passages),
            hooks=hooks,
            sources=tuple(dict.fromkeys([*(f"skill:{name}" for name in names), *(own for own, _ in passages)])),
            labels={"skill": names[0], "skills": names} if names else {},
            kind="skills",
        )

    def control(self, condition: str, questions: Sequence[Question]) -> SkillMemory | None:
        """`wrong` swaps each skill for the library's next, or for a decoy where there is no other."""
        if condition == "text" and not all(
            map(self._fits_as_text, {n for own in self.pick_all(questions) for n in own})
        ):
            return None
        control = copy.copy(self)
        control._as_text, control._wrong = self._as_text or condition == "text", condition == "wrong"
        return control

    def _fitting(self, turns: Sequence[str]) -> dict[str, list[str]]:
        """For each turn, the skills that are near enough, nearest first."""
        skills, turns = list(self._library.skills.values()), list(dict.fromkeys(turns))
        if not turns:
            return {}
        vectors = self._keys.embed(turns)
        if vectors.shape[1] != self._index.d:
            raise ArtifactError(f"the keys of {self._library.path} do not fit this encoder; name a --skill")
        cosines, nearest = self._index.search(vectors, min(_SHORTLIST + len(self._always), len(skills)))
        near = ([(skills[i], c) for i, c in zip(*own, strict=True)] for own in zip(nearest, cosines, strict=True))
        return {
            turn: [skill.name for skill, cosine in own if cosine >= skill.threshold and not skill.is_always_on]
            for turn, own in zip(turns, near, strict=True)
        }

    def _look_up(self, given: Sequence[Sequence[str]], questions: Sequence[Question]) -> list[list[tuple[str, str]]]:
        """For each question, the source and the text of every passage that its hybrid skills have for it."""
        found: list[list[tuple[str, str]]] = [[] for _ in questions]
        for name, text in () if self._as_text else self._library.texts.items():
            if rows := [row for row, names in enumerate(given) if name in names]:
                if name not in self._lookups:
                    self._lookups[name] = Lookup(text, self._keys)
                for row, own in zip(rows, self._lookups[name].find([questions[row] for row in rows]), strict=True):
                    found[row] += [(f"skill:{name}/{text.places[number]}", text.passages[number]) for number in own]
        return found

    def _instruction(self, name: str) -> str:
        if self._as_text:
            return self._full_texts(name) or _DECOY_TEXT
        return self._library.texts[name].always if name in self._library.texts else ""

    def _fits_as_text(self, name: str) -> bool:
        text, runtime = self._full_texts(name), self._runtime
        if not text or not runtime.settings.is_local:
            return bool(text)
        return len(runtime.decoder.chat.encode_text(text)) + _QUESTION_TOKENS < runtime.decoder.context

    def _hook(self, slot: int, name: str, right: str, system: str) -> Hook:
        """A row's skills are read one after another, each through a source of its own."""
        from agentmem_compilers.skill.hooks import SkillHooks

        if slot == len(self._slots):
            self._slots.append(SkillHooks(self._runtime.decoder, self._reader))
        memory = self._library.skills[right if name == _DECOY else name].memory
        if name == _DECOY:  # the same values in another order: as large a push, with no skill in it
            memory = np.random.RandomState(0).permutation(memory.ravel()).reshape(memory.shape)
        return self._slots[slot].hook(memory, system)

    def _others_than(self, names: Sequence[str]) -> list[str]:
        usable = [other for other in self._library.skills if not self._as_text or self._full_texts(other)]
        start = usable.index(names[0]) if names and names[0] in usable else 0
        others = [other for other in usable[start:] + usable[:start] if other not in names]
        return (others + [_DECOY] * len(names))[: len(names)]

    def _require(self, name: str) -> None:
        library = self._library
        if name not in library.skills:
            raise InputError(f"{library.path} has no skill {name!r}; it has {', '.join(library.names[:20])}")
        if self._as_text and not self._full_texts(name):
            raise InputError(f"the text of {name} is unavailable: {library.path} lacks the source it was compiled from")

    @cached_property
    def _index(self) -> Any:
        return load_index(self._library)

    @cached_property
    def _reader(self) -> Reader:
        from agentmem_compilers.skill.reader import load_reader

        assert self._library.reader is not None
        return load_reader(self._library.reader, self._runtime.decoder)


def _names(listed: str | None) -> list[str]:
    return [name for part in (listed or "").split(",") if (name := part.strip())]
