"""Testing a delta before it is applied, by attempting tasks again with it. A Curator's platitude fixes nothing."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from agentmem_compilers.guidelines.attempting.curation import AttemptedTask, Delta
from agentmem_compilers.guidelines.attempting.generators import Generator
from agentmem_compilers.guidelines.delivery.deliverer import as_text
from agentmem_stores.guidelines.wording import subject_stems
from agentmem_stores.sources.trajectories.episode import FAILURE, INFRASTRUCTURE, SUCCESS, UNKNOWN

_SOLVED_KEPT = 256


@dataclass(frozen=True, eq=False)
class _Replay:
    delta: Delta
    attempt: AttemptedTask

    def text(self, with_delta: bool) -> str:
        given = self.attempt.given
        return as_text(self.delta.applied_to(given) if with_delta else [guideline.line for guideline in given])


class Replayer:
    """Replays a delta's own task, and those of the latest `solved` ones that it is likeliest to affect."""

    def __init__(self, generator: Generator, replays: int) -> None:
        self._generator, self._replays = generator, replays
        self.solved: deque[AttemptedTask] = deque(maxlen=_SOLVED_KEPT)

    def objections(self, deltas: Sequence[Delta]) -> list[str | None]:
        """Return the reason to refuse each delta, or None. All their replays go to the generator at once."""
        replays = [_Replay(delta, attempt) for delta in deltas for attempt in self._to_replay(delta)]
        outcomes = self._outcomes(replays, with_delta=True)
        # An agent that samples may have solved a task by luck, so a break must show again, and not without the delta.
        broken = [replay for replay in replays if (replay.attempt.outcome, outcomes[replay]) == (SUCCESS, FAILURE)]
        outcomes |= self._outcomes(broken, with_delta=True)
        broken = [replay for replay in broken if outcomes[replay] == FAILURE]
        controls = self._outcomes(broken, with_delta=False)
        for replay, control in controls.items():
            outcomes[replay] = {FAILURE: UNKNOWN, INFRASTRUCTURE: INFRASTRUCTURE}.get(control, FAILURE)
        return [
            _objection(
                delta, [(replay.attempt.outcome, outcomes[replay]) for replay in replays if replay.delta is delta]
            )
            for delta in deltas
        ]

    def _outcomes(self, replays: Sequence[_Replay], *, with_delta: bool) -> dict[_Replay, str]:
        tasks, texts = [replay.attempt.task for replay in replays], [replay.text(with_delta) for replay in replays]
        episodes = self._generator(tasks, texts) if replays else ()
        return {replay: episode.outcome for replay, episode in zip(replays, episodes, strict=True)}

    def _to_replay(self, delta: Delta) -> list[AttemptedTask]:
        if delta.source.outcome not in (SUCCESS, FAILURE):  # a replay could show nothing either
            return []
        words, changed = subject_stems(delta.source.task.text), {target.id for target in delta.targets}

        def nearness(attempt: AttemptedTask) -> tuple[bool, int]:
            had_target = any(guideline.id in changed for guideline in attempt.given)
            return had_target, len(words & subject_stems(attempt.task.text))

        others = (attempt for attempt in reversed(self.solved) if attempt.task.text != delta.source.task.text)
        return [delta.source, *sorted(others, key=nearness, reverse=True)][: self._replays]


def _objection(delta: Delta, outcomes: Sequence[tuple[str, str]]) -> str | None:
    """`outcomes` are those of each task before the delta and with it, starting with the delta's own task."""
    if any(after == INFRASTRUCTURE for _, after in outcomes):
        return "the generator failed in a replay"
    if any(before == SUCCESS and after == FAILURE for before, after in outcomes):
        return "it broke a solved task in a replay"
    if delta.op in ("add", "update") and outcomes and outcomes[0] == (FAILURE, FAILURE):
        return "it did not fix its own task in a replay"
    return None
