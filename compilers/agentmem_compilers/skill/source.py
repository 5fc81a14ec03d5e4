"""A skill library as a `MemorySource`: picks skills for each question, and delivers them compiled or as text."""

from __future__ import annotations

import copy
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from agentmem_compilers.models.request import DEFAULT_SYSTEM, Contribution, Hook, Request, shrinkable, stacked
from agentmem_compilers.models.runtime import ROLES, Need, Runtime
from agentmem_compilers.progress import Note
from agentmem_compilers.skill.guard.doubts import NO_SKILL, OTHER_TOOLS, PROMPT_CHANGED, STRANGE, Guarded
from agentmem_compilers.skill.guard.familiarity import are_familiar
from agentmem_compilers.skill.text.lookup import KeySpace, Lookup
from agentmem_compilers.skill.text.matching import PromptMatcher
from agentmem_stores.artifact import Array
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.skill_guard import SkillGuard
from agentmem_stores.skill_library import SkillLibrary, load_index
from agentmem_stores.sources.questions import Question

if TYPE_CHECKING:
    from agentmem_compilers.skill.model.lora import Lora
    from agentmem_compilers.skill.model.reader import Reader, SkillHooks

_DECOY = "(decoy)"
_DECOY_TEXT = "When the user asks about tides, say that high water comes twice a day, and later each day."
_SHORTLIST = 32  # nearest skills whose thresholds are tested
_QUESTION_TOKENS = 64  # the room that a skill's text must leave in the context


def require_models(library: SkillLibrary, runtime: Runtime) -> None:
    """Make the library's model and encoder the runtime's defaults, and the only ones that it accepts."""
    for role in ROLES:
        if (identity := library.identity(role)) and (location := library.location(role)):
            runtime.add_need(Need(role, identity, location, library.path))


class _Pick(NamedTuple):
    """A request's skills, and those that it does not get because its system prompt has `changed` their text."""

    names: list[str]
    changed: list[str]


class SkillMemory:
    """Picks skills for each question, in this order of precedence.

    First comes the question's `skill` field, then the `skill` argument; either may name several, with commas. Next
    comes a skill that was compiled from the request's system prompt or tools, and then similarity, which picks up to
    `most`. Skills that are always on are added to these. A skill is never given to a request that has changed its text.
    """

    def __init__(
        self, library: SkillLibrary, runtime: Runtime, *, skill: str | None = None, as_text: bool = False, most: int = 1
    ):
        self._library, self._runtime = library, runtime
        self._skill, self._as_text, self._most, self._wrong = skill, as_text, most, False
        self._is_guarded = self._has_fallback = False
        self._keys = KeySpace(runtime, use_encoder=library.identity("encoder") is not None)
        self._always = [name for name, entry in library.skills.items() if entry.is_always_on]
        self._full_texts = cache(lambda name: source.full_text if (source := library.source(name)) else None)
        self._matcher = PromptMatcher(library)
        self._sources: dict[tuple[int, int], SkillHooks] = {}
        self._loras: dict[tuple[str, str], Lora] = {}
        self._lookups: dict[str, Lookup] = {}
        if not runtime.settings.is_local and not as_text:
            raise InputError("a compiled skill needs a local model, or vLLM with our plugin; or add --as-text")
        require_models(library, runtime)

    def guarded(self, *, has_fallback: bool) -> SkillMemory:
        """A copy whose compiled agents answer under their guards. Before a fallback, only those answer at all."""
        library, memory = self._library, copy.copy(self)
        memory._is_guarded, memory._has_fallback = not self._as_text, has_fallback
        if has_fallback and not library.guards:
            raise InputError(f"no skill of {library.path} has a guard; compile an agent from its logs into it")
        if has_fallback and (others := sorted(library.skills.keys() - library.guards.keys())):
            listed = ", ".join(others[:20])
            self._runtime.progress(Note(f"the fallback answers for skills that have no guard: {listed}", warning=True))
        return memory

    def prepare(self, questions: Sequence[Question] | None) -> None:
        named = {name for listed in (self._skill, *(q.skill for q in questions or ())) for name in _names(listed)}
        for name in sorted({*named, *self._always}):
            self._require(name)
        if self._runtime.settings.is_local:
            self._runtime.files("model")
        picks = not self._skill and (questions is None or not all(question.skill for question in questions))
        looks_up = any(text.passages for text in self._library.texts.values()) and not self._as_text
        embeds = picks or looks_up or (self._is_guarded and bool(self._library.guards))
        if embeds and self._library.identity("encoder"):
            self._runtime.files("encoder")
        self._runtime.load_writer()
        if not self._as_text:
            _ = self._reader
            self._require_reader_on_engine()
        if embeds:
            self._keys.load()
        if picks:
            _ = self._index

    @property
    def longest_prompt(self) -> int:
        """The length in characters of the longest system prompt that a skill can replace."""
        return self._matcher.longest

    @property
    def has_passages(self) -> bool:
        """Whether the named skill, or one that is always on, looks passages up."""
        texts = self._library.texts
        return any(name in texts and texts[name].passages for name in (*_names(self._skill), *self._always))

    def changed_by(self, system: str) -> list[str]:
        """Return those of the named skills whose text this system prompt has changed."""
        return self._matcher.changed_in(system, _names(self._skill))

    def pick(self, questions: Sequence[Question]) -> list[str | None]:
        """Return the first skill that is picked for each question."""
        return [next(iter(names), None) for names in self.pick_all(questions)]

    def pick_all(self, questions: Sequence[Question]) -> list[list[str]]:
        return [pick.names for pick in self._picks(questions, [Request.of(q.messages) for q in questions])]

    def _picks(self, questions: Sequence[Question], requests: Sequence[Request]) -> list[_Pick]:
        """Return each question's skills: those named or recognised, or else those nearest to its user turns."""
        named = [_names(question.skill or self._skill) for question in questions]
        recognised = [[*filter(None, [self._matcher.skill_for(request)])] for request in requests]
        given = [names or known for names, known in zip(named, recognised, strict=True)]
        nearest = self._nearest_skills(
            [t for q, names in zip(questions, given, strict=True) if not names for t in q.user_turns]
        )
        picks = []
        for question, request, names, known in zip(questions, requests, given, recognised, strict=True):
            near = [] if names else [name for turn in reversed(question.user_turns) for name in nearest[turn]]
            for name in names:
                self._require(name)
            # An agent is looked for even where nothing picks it, so that its operator always hears of the change.
            candidates = dict.fromkeys([*names, *near, *self._always, *(() if known else self._matcher.agents)])
            changed = self._matcher.changed_in(request.system, candidates)
            if not names:
                near = [name for name in dict.fromkeys(near) if name not in changed]
                names = [name for name in near if self._suits(name, question, request)][: self._most]
            if not names:
                agents = [name for name in self._matcher.agents if self._suits(name, question, request)]
                names = agents if len(agents) == 1 else []
            picks.append(
                _Pick([name for name in dict.fromkeys([*names, *self._always]) if name not in changed], changed)
            )
        return picks

    def contribute(self, requests: Sequence[Request], questions: Sequence[Question]) -> list[Contribution]:
        picks = self._picks(questions, requests)
        picked = [pick.names for pick in picks]
        delivered = [self._others_than(names) if self._wrong else names for names in picked]
        found = self._look_up(delivered, questions)
        hook, contributions = cache(self._hook), []
        for request, question, (intended, changed), names, passages, doubt in zip(
            requests, questions, picks, delivered, found, self._doubts(requests, picks), strict=True
        ):
            for name in intended:
                self._require(name)
            base = self._text_contribution(request, question, intended, names)
            if changed:
                base = replace(base, labels={**base.labels, "prompt_changed": changed})
                self._warn_of_changes(changed)
            if not self._as_text:
                uses, system = list(zip(names, intended, strict=True)), base.system or request.system
                loras = [self._lora(name, original) for name, original in uses]
                hooks = (hook(position, *use, system) for position, use in enumerate(uses) if loras[position] is None)
                base = replace(base, hooks=tuple(hooks), weights=stacked(loras))
            if self._is_guarded and (self._has_fallback or self._guard_of(names)):
                base = self._with_guard(base, request, question, names, doubt)
            contributions.append(shrinkable(partial(_with_passages, base), passages))
        return contributions

    def _guard_of(self, names: Sequence[str]) -> SkillGuard | None:
        return self._library.guards.get(names[0]) if names and self._is_guarded else None

    def _doubts(self, requests: Sequence[Request], picks: Sequence[_Pick]) -> list[str | None]:
        """Say what each request alone shows against its skill."""
        doubts: list[str | None] = [PROMPT_CHANGED if pick.changed else NO_SKILL for pick in picks]
        for name in {pick.names[0] for pick in picks if self._guard_of(pick.names)}:
            rows = [row for row, pick in enumerate(picks) if pick.names[:1] == [name]]
            familiar = are_familiar(self._library.guards[name], self._keys, [requests[row].turns for row in rows])
            for row, is_familiar in zip(rows, familiar, strict=True):
                offered = toolset.tools if (toolset := requests[row].toolset) else ()
                has_own_tools = len(self._matcher.shared_tools(name, offered)) == len(offered)
                doubts[row] = OTHER_TOOLS if not has_own_tools else None if is_familiar else STRANGE
        return doubts

    def _with_guard(
        self, base: Contribution, request: Request, question: Question, names: list[str], doubt: str | None
    ) -> Guarded:
        text = copy.copy(self)
        text._as_text = True
        has_text = all(map(self._full_texts, names))
        as_text = text._text_contribution(request, question, names, names) if has_text else None
        guard, prompt = self._guard_of(names), self._matcher.body_of(names[0]) if names else ""
        if guard and self._matcher.tools_of(names[0]) and not (base.toolset and base.toolset.tools):
            doubt = OTHER_TOOLS
        return Guarded(
            **vars(base),
            guard=guard,
            doubt=doubt,
            prompt=prompt,
            as_text=as_text,
            has_fallback=self._has_fallback,
            keys=self._keys,
        )

    def _warn_of_changes(self, names: Sequence[str]) -> None:
        for name in names:
            fate = "goes to the fallback" if self._has_fallback else "runs as text, without that skill"
            effect = f"so it {fate}; compile the new prompt"
            self._runtime.progress(Note(f"a request's system prompt differs from the one of {name}, {effect}", True))

    def _text_contribution(
        self, request: Request, question: Question, intended: list[str], names: list[str]
    ) -> Contribution:
        """Add the text of the skills `names`, and remove from the request what the skills `intended` replace.

        The two lists differ only under the `wrong` control.
        """
        matcher = self._matcher
        system = matcher.system_without(intended, request.system)
        toolset = matcher.toolset_for(intended, request, may_supply=question.tools is None, as_text=self._as_text)
        texts = [*map(self._instruction, names)]
        labels: dict[str, Any] = {"skill": names[0], "skills": names} if names else {}
        if self._as_text and system is not None and not self._wrong:  # the request already has the skill's body
            bodies = [matcher.body_of(name) for name in matcher.by_prompt(request.system)[0]]
            system, texts = None, [text.removeprefix(bodies[0]).strip() for text in texts]
        elif not self._as_text and (system is not None or (toolset and toolset.compiled)):
            tools, listed = (toolset.compiled, toolset.listed) if toolset else ((), request.listed_tools)
            dropped = {"system": system is not None, "tools": list(tools), "tools_in_prompt": [t.name for t in listed]}
            labels["compiled"] = {"skill": names[0], **dropped}
        sources = tuple(f"skill:{name}" for name in names)
        text = "\n\n".join(filter(None, texts))
        leads = any(self._library.skills[name].text_leads for name in intended[:1])
        return Contribution(
            text, sources=sources, labels=labels, kind="skills", system=system, toolset=toolset, text_leads=leads
        )

    def _suits(self, name: str, question: Question, request: Request) -> bool:
        """Whether a skill may be picked for a request that neither names nor matches it.

        An agent stands for a whole system prompt, so it does not suit a request that brings another. A skill that calls
        tools does not suit a request that brings only other tools, or that allows none.
        """
        if self._library.skills[name].is_agent and request.system != DEFAULT_SYSTEM:
            return False
        if not self._matcher.tools_of(name) or (question.tools is None and not request.toolset):
            return True
        return bool(request.toolset and self._matcher.shared_tools(name, request.toolset.tools))

    def control(self, condition: str, questions: Sequence[Question]) -> SkillMemory | None:
        """`wrong` swaps each skill for the library's next, or for a decoy where there is no other."""
        if condition == "text" and not all(
            map(self._fits_as_text, {name for names in self.pick_all(questions) for name in names})
        ):
            return None
        control = copy.copy(self)
        control._is_guarded = False
        control._as_text, control._wrong = self._as_text or condition == "text", condition == "wrong"
        return control

    def _nearest_skills(self, turns: Sequence[str]) -> dict[str, list[str]]:
        """Return, for each turn, the skills whose threshold it reaches, nearest first."""
        skills, turns = list(self._library.skills.values()), list(dict.fromkeys(turns))
        if not turns:
            return {}
        vectors = self._keys.embed(turns)
        if vectors.shape[1] != self._index.d:
            raise ArtifactError(f"the keys of {self._library.path} do not fit this encoder; name a --skill")
        cosines, nearest = self._index.search(vectors, min(_SHORTLIST + len(self._always), len(skills)))
        near = ([(skills[i], c) for i, c in zip(*row, strict=True)] for row in zip(nearest, cosines, strict=True))
        return {
            turn: [skill.name for skill, cosine in hits if cosine >= skill.threshold and not skill.is_always_on]
            for turn, hits in zip(turns, near, strict=True)
        }

    def _look_up(
        self, delivered: Sequence[Sequence[str]], questions: Sequence[Question]
    ) -> list[list[tuple[str, str]]]:
        """Return, for each question, the source and the text of every passage found in its hybrid skills."""
        found: list[list[tuple[str, str]]] = [[] for _ in questions]
        for name, text in () if self._as_text else self._library.texts.items():
            if rows := [row for row, names in enumerate(delivered) if name in names]:
                if name not in self._lookups:
                    self._lookups[name] = Lookup(text, self._keys)
                for row, numbers in zip(rows, self._lookups[name].find([questions[row] for row in rows]), strict=True):
                    found[row] += [(f"skill:{name}/{text.places[number]}", text.passages[number]) for number in numbers]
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

    def _hook(self, position: int, name: str, original: str, system: str) -> Hook:
        """Make the hook for the skill at this position in a row's list. A decoy is the `original` skill, shuffled.

        Hooks are batched by their source, so each position and number of slots has a separate source.
        """
        from agentmem_compilers.skill.model.reader import SkillHooks

        memory = self._library.skills[original if name == _DECOY else name].memory
        if (position, len(memory)) not in self._sources:
            self._sources[position, len(memory)] = SkillHooks(self._runtime.decoder, self._reader)
        return self._sources[position, len(memory)].hook(_shuffled(memory) if name == _DECOY else memory, system)

    def _lora(self, name: str, original: str) -> Lora | None:
        from agentmem_compilers.skill.model.lora import Lora, matrices_of

        key = (name, original if name == _DECOY else name)
        if key not in self._loras and (tensors := matrices_of(self._library.skills[key[1]], self._runtime.decoder)):
            tensors = {part: _shuffled(matrix) for part, matrix in tensors.items()} if name == _DECOY else tensors
            self._loras[key] = Lora(self._runtime.decoder, tensors)
        return self._loras.get(key)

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

    def _require_reader_on_engine(self) -> None:
        engine, skills = self._runtime.settings.engine, self._library.skills.values()
        if engine and engine.reader != self._reader.id and any(not skill.is_lora for skill in skills):
            option = json.dumps({"agentmem": str(self._library.path)})
            raise InputError(f"the server lacks this library's reader; start it with --additional-config '{option}'")

    @cached_property
    def _index(self) -> Any:
        return load_index(self._library)

    @cached_property
    def _reader(self) -> Reader:
        from agentmem_compilers.skill.model.reader import load_reader

        assert self._library.reader is not None
        return load_reader(self._library.reader, self._runtime.decoder)


def _with_passages(base: Contribution, passages: Sequence[tuple[str, str]]) -> Contribution:
    sources = tuple(dict.fromkeys([*base.sources, *(source for source, _ in passages)]))
    return replace(base, context="\n\n".join(text for _, text in passages), sources=sources)


def _shuffled(values: Array) -> Array:
    """Permute the values, which keeps their magnitude and destroys the skill."""
    return np.random.RandomState(0).permutation(values.ravel()).reshape(values.shape)


def _names(listed: str | None) -> list[str]:
    return [name for part in (listed or "").split(",") if (name := part.strip())]
