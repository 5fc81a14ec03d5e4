"""The moments of a run that can teach something, each as a short excerpt for a model or a person to read.

An excerpt never has the result of a call that worked, which is where a planted instruction would be.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from agentmem_compilers.guidelines.intake.cleaning import CUT, clipped
from agentmem_compilers.guidelines.mining import corrections, trials
from agentmem_compilers.guidelines.mining.calls import Call, calls_of, texts_in
from agentmem_compilers.guidelines.mining.cures import FILE
from agentmem_compilers.guidelines.mining.errors import Failure, failures, is_specific
from agentmem_compilers.guidelines.mining.turns import GAP, user_turns, without_pasted
from agentmem_stores.guidelines.records import USER_SAID, Evidence, Run, one_line
from agentmem_stores.guidelines.sightings import Topic
from agentmem_stores.guidelines.wording import subject_stems
from agentmem_stores.sources.trajectories.episode import SUCCESS

# The kinds of moment.
CURED = "cured"
WRONG_VALUE = "wrong value"
DIVERGED = "parted"
SAID = "said"  # a user's turn, of which only a model can tell whether it lasts

_CALL_CHARACTERS = 240
_ERROR_CHARACTERS = 240
_TURN_CHARACTERS = 600
_ACTION_CHARACTERS = 160
_CALLS_SHOWN = 3
_CHANGES = {
    "instead": "`{}` was used instead",
    "first": "`{}` was called first",
    "run": "`{}` was run first",
    "variable": "`{}` was set",
    "rename": "`{1}` was passed instead of `{0}`",
    "set": "`{}` was {}",
    "add": "`{}` was added",
    "drop": "`{}` was left out",
    "write": "`{}` was written as {}",
    "check": "the value of `{}`",
}


@dataclass(frozen=True)
class Moment:
    """A fixed error, a user's turn, or a point where a passed and a failed trial diverged.

    A rule about the moment must name one of its `cures`. `trouble` is a number of wasted calls. A moment that
    `is_tentative` may apply to its task alone, and one that `always_waits` needs a person however often it recurs.
    `users_words` are those of a turn. `files` are the files that this task happened to work on.
    """

    kind: str
    topic: Topic
    excerpt: str
    evidence: Evidence
    action: str
    cures: Sequence[str]
    trouble: float
    is_tentative: bool = False
    always_waits: bool = False
    users_words: str = ""
    files: Sequence[str] = ()
    confidence: float = 1.0

    @property
    def change(self) -> str:
        """The excerpt's last line, which says what the agent did or was told to do differently."""
        return self.excerpt.rpartition("\n")[2]


def moments_in(run: Run, calls: Sequence[Call], other: Run | None = None) -> list[Moment]:
    """Return one moment for each topic: certain ones first, and then by the calls that they wasted.

    `other` is a trial of the same task with the opposite outcome.
    """
    by_topic: dict[Topic, Moment] = {}
    cured = (moment for failure in failures(run, calls) if (moment := _cured(run, failure)))
    for moment in (*cured, *(_diverged(run, other) if other else ())):
        if moment.topic not in by_topic or by_topic[moment.topic].is_tentative > moment.is_tentative:
            by_topic[moment.topic] = moment
    return sorted(by_topic.values(), key=lambda moment: (moment.is_tentative, -moment.trouble))


def other_turns(run: Run, found: Collection[corrections.Correction]) -> list[Moment]:
    """Return a moment for each distinct turn of the user's, unless it is mostly a correction that code has `found`."""
    by_words: dict[str, Moment] = {}
    for turn in user_turns(run):
        if 2 * sum(len(correction.quote) for correction in found if correction.step == turn.step) > len(turn.text):
            continue
        words = clipped(one_line(without_pasted(turn.text).replace(GAP, CUT)), _TURN_CHARACTERS)
        if len(subject_stems(words)) >= corrections.FEWEST_WORDS and words not in by_words:
            by_words[words] = Moment(
                SAID,
                (SAID, words),
                f"The agent: {turn.last_action(_ACTION_CHARACTERS)}\n{USER_SAID}{words}",
                Evidence(run.id, turn.step, turn.text.strip()[:_TURN_CHARACTERS]),
                action="",
                cures=[],
                trouble=corrections.TROUBLE,
                is_tentative=True,
                always_waits=True,  # one-off requests, such as "commit this", recur too
                users_words=words,
            )
    return [*by_words.values()]


def excerpt_of_turn(run: Run, step: int, quote: str) -> str:
    """Show a user's words after the last call before them."""
    earlier = [call for call in calls_of(run) if call.step < step]
    action = f"The agent called: {_shown(earlier[-1])}\n" if earlier else ""
    return action + USER_SAID + one_line(quote)


def _cured(run: Run, failure: Failure) -> Moment | None:
    cure, call, message = failure.cure, failure.call, failure.error.message
    if not cure or cure.is_typo:
        return None
    # A wrong argument value may be one task's mistake, and teaches nothing unless the error says what was wrong.
    is_new_value = all(change[0] == "check" or _is_unasked_value(change, message) for change in cure.changes)
    if is_new_value and not is_specific(failure.error.signature):
        return None
    exact = {change[1] for change in cure.changes if change[0] in ("set", "write")}
    changes = sorted(change for change in cure.changes if change[0] not in ("check", "add") or change[1] not in exact)
    names = {part for change in changes for part in change[1:]}
    lines = [f"This call failed: {_shown(call, names)}", f"The error: {clipped(message, _ERROR_CHARACTERS)}"]
    lines += [f"Then this worked: {_shown(later, names)}" for later in cure.calls[-_CALLS_SHOWN:]]
    lines.append("What changed: " + "; ".join(_CHANGES[kind].format(*parts) for kind, *parts in changes))
    cures, kind = [change[2 if change[0] == "rename" else 1] for change in changes], CURED
    if all(change[0] == "check" for change in changes):  # the new value is specific to this task; the error is not
        cures, kind = [failure.error.signature], WRONG_VALUE
    values = (text for shown in (call, *cure.calls) for text in texts_in(shown.arguments))
    files = sorted({text for text in values if FILE.fullmatch(text) and text not in lines[-1]}, key=len, reverse=True)
    evidence = Evidence(run.id, call.step, failure.error.quote)
    return Moment(
        kind,
        failure.topic,
        "\n".join(lines),
        evidence,
        call.action,
        cures,
        cure.lost_calls,
        is_tentative=is_new_value and kind == CURED,
        always_waits=failure.is_told,
        files=files,
    )


def _is_unasked_value(change: Sequence[str], message: str) -> bool:
    return change[0] == "set" and change[2].strip('"') not in message


def _diverged(run: Run, other: Run) -> Iterator[Moment]:
    """Two trials also differ by chance, so each of these moments is tentative."""
    pair, passed = trials.TaskTrials(), run if run.episode.outcome == SUCCESS else other
    for trial in (run, other):
        pair.add(trial, calls_of(trial))
    for divergence in pair.divergences():
        _, kind, action, cure, *value = divergence.topic
        change = _CHANGES["set"].format(cure, *value) if kind == "value" else _CHANGES["first"].format(cure)
        lines = [f"The run that failed called: {_shown(divergence.failed)}"]
        lines += [f"The run that passed called: {_shown(call)}" for call in divergence.passed]
        excerpt = "\n".join([*lines, f"What differed in the run that passed: {change}"])
        evidence = Evidence(passed.id, divergence.passed[0].step, divergence.passed[0].action)
        moment = Moment(DIVERGED, divergence.topic, excerpt, evidence, action, [cure], trials.TROUBLE)
        yield replace(moment, is_tentative=True, confidence=trials.CONFIDENCE)


def _shown(call: Call, wanted: Collection[str] = ()) -> str:
    """Format a call for an excerpt. A long call shows only its `wanted` arguments."""
    if call.shell:
        return clipped(one_line("; ".join([*call.shell.preparation, call.shell.text])), _CALL_CHARACTERS)
    arguments = {name: f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in call.arguments.items()}
    if sum(map(len, arguments.values())) > _CALL_CHARACTERS // 2:
        arguments = {name: text for name, text in arguments.items() if name in wanted} | {"": "…"}
    return f"{call.action}({clipped(', '.join(arguments.values()), _CALL_CHARACTERS)})"
