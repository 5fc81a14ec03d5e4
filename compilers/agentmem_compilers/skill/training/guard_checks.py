"""Making a compiled agent's guard, from its replies to conversations that nothing else has used."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from agentmem_compilers.models.generator import Reply
from agentmem_compilers.models.request import DEFAULT_SYSTEM
from agentmem_compilers.skill.guard.doubts import STRANGE, checked_turn, settled
from agentmem_compilers.skill.guard.familiarity import are_familiar, exemplars_of, uncalled_tools
from agentmem_compilers.skill.guard.grounding import copied_arguments
from agentmem_compilers.skill.inputs import SkillInputs
from agentmem_compilers.skill.text.lookup import KeySpace
from agentmem_compilers.skill.training.agent_examples import DialogueSplit, Passages, turns_in
from agentmem_compilers.skill.training.contest import Contender, Contest, Showing, fits, is_as_logged
from agentmem_compilers.skill.training.targets import Demonstration
from agentmem_stores.skill_guard import CheckedTurn, ComparedTurn, SkillGuard
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.tools.definitions import tools_json
from agentmem_stores.sources.tools.dialogues import Dialogue


@dataclass(frozen=True)
class GuardMaker:
    inputs: SkillInputs
    keys: KeySpace
    contest: Contest
    skill: Contender
    passages: Passages

    def guard(self, split: DialogueSplit, showing: Showing, text: Showing | None) -> SkillGuard:
        """`showing` and `text` are how the skill and its whole prompt did in the contest."""
        inputs = self.inputs
        guard = SkillGuard(
            promise=inputs.promise,
            logged_conversations=len(inputs.examples),
            logged_turns=turns_in(inputs.examples),
            exemplars=exemplars_of(split.training, self.keys),
            unrelated=self.keys.unrelated,
            copied=copied_arguments(split.training, f"{inputs.source.body}\n{tools_json(inputs.tools)}"),
            checked=(),
            compared=(),
            replies=self.contest.judge.replies,
            uncalled=uncalled_tools(split.training, inputs.tools, self.keys),
        )
        compared = self._compared(guard, showing, text) if text and text is not showing else ()
        return settled(
            replace(guard, checked=self._checked(guard, split.calibration), compared=compared), inputs.promise
        )

    def _checked(self, guard: SkillGuard, dialogues: Sequence[Dialogue]) -> tuple[CheckedTurn, ...]:
        """As in service, a strange turn gets no reply. One that does not fit the context could get none."""
        conversation_of = {turn: n for n, dialogue in enumerate(dialogues) for turn in self._turns_of(dialogue)}
        turns = [turn for turn in conversation_of if fits(self.skill.maker, turn)]
        familiar = self._familiar(guard, turns)
        label = f"{self.inputs.name}: setting the guard"
        replies = dict(zip(familiar, self.contest.replies(self.skill, familiar, label), strict=True))
        return tuple(replace(self._check(guard, t, replies.get(t)), conversation=conversation_of[t]) for t in turns)

    def _compared(self, guard: SkillGuard, showing: Showing, text: Showing) -> tuple[ComparedTurn, ...]:
        ours, theirs, logged = self.contest.scored(showing), self.contest.scored(text), set(self.contest.turns)
        familiar = set(self._familiar(guard, [turn for turn, _, _ in ours]))
        return tuple(
            ComparedTurn(self._check(guard, turn, reply if turn in familiar else None), other - own, turn in logged)
            for (turn, reply, own), (_, _, other) in zip(ours, theirs, strict=True)
        )

    def _check(self, guard: SkillGuard, turn: Demonstration, reply: Reply | None) -> CheckedTurn:
        if reply is None:
            return CheckedTurn(0, (), 0.0, STRANGE, is_as_logged=False)
        checked = checked_turn(guard, self.keys, self.inputs.source.body, self.skill.maker.request(turn), reply)
        return replace(checked, is_as_logged=is_as_logged(reply, turn))

    def _familiar(self, guard: SkillGuard, turns: Sequence[Demonstration]) -> list[Demonstration]:
        verdicts = are_familiar(guard, self.keys, [turn.turns for turn in turns])
        return [turn for turn, is_familiar in zip(turns, verdicts, strict=True) if is_familiar]

    def _turns_of(self, dialogue: Dialogue) -> list[Demonstration]:
        places, role = dialogue.learned, dialogue.system or DEFAULT_SYSTEM
        contexts = self.passages([Question("", dialogue.turns[:place]) for place in places])
        pairs = zip(places, contexts, strict=True)
        return [Demonstration(dialogue.turns[:place], role, dialogue.turns[place], context) for place, context in pairs]
