"""Asking a model whether it knows a fact.

A probe is a fact's answers and several wordings of its question: those in its record, those that code makes, and
those that the model writes.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from agentmem_compilers.facts import english
from agentmem_compilers.facts.english import answered, parse
from agentmem_compilers.metrics import contains_answer
from agentmem_compilers.models.request import Request, with_context
from agentmem_stores.facts.records import LedgerEntry, Probe, plain
from agentmem_stores.sources.kinds import Fact
from agentmem_stores.sources.messages import Message

GenerateTexts = Callable[[Sequence[Request]], list[str]]

# Each example has a sentence, its answer, and a question for it in each of three styles.
_EXAMPLES = (
    (
        "The river Tamsel rises in the Orrin Hills.",
        "Orrin Hills",
        "Where does the river Tamsel rise?",
        "Name the place in which the river Tamsel has its source.",
        "Do you know where the river Tamsel begins?",
    ),
    (
        "The architect of Velden Hall is Mara Quist.",
        "Mara Quist",
        "Who is the architect of Velden Hall?",
        "Tell me the person who designed Velden Hall.",
        "Velden Hall was planned by which architect?",
    ),
    (
        "The Norvik K2 weighs 14 kg.",
        "14 kg",
        "How much does the Norvik K2 weigh?",
        "Give the weight of the Norvik K2.",
        "I would like to know how heavy the Norvik K2 is.",
    ),
)
_GUESSABLE = {"yes", "no", "true", "false"}
_REQUEST = re.compile(r"\?$|^(?:Name|Tell|Give|State|List|Identify|Provide|Find|Please|I would like|I'd like|I want)\b")
_WORDS_UNASKED = 4  # a fact with more words that its probe lacks says more than the probe can test
_ROUTING_WORDINGS = 3
_MOST_QUESTIONS = 8

_REFUSAL = re.compile(r"\b(?:sorry|not sure|unable|cannot|can't|don't (?:know|have)|no information)\b", re.IGNORECASE)


def answers_of(fact: Fact) -> tuple[str, ...]:
    """Return the answers to a question about this fact, or nothing if no part of it can serve as one."""
    if fact.answers:
        found = fact.answers
    elif pair := answered(fact.text):
        found = (pair[1],)
    else:
        found = (statement.value,) if (statement := parse(fact.text)) else ()
    return () if _GUESSABLE & set(map(plain, found)) else found


def given_questions(fact: Fact) -> list[str]:
    return list(dict.fromkeys(filter(None, (fact.question, (answered(fact.text) or [None])[0], *fact.paraphrases))))


def reply_of(fact: Fact) -> tuple[str, int, int]:
    """Return the reply that states the fact, and the start and end of the answer within it."""
    answers = answers_of(fact)
    if not answered(fact.text):
        for answer in answers:
            if found := list(re.finditer(rf"(?<!\w){re.escape(answer)}(?!\w)", fact.text, re.IGNORECASE)):
                return fact.text, *found[-1].span()
    return answers[0], 0, len(answers[0])


def probe_of(fact: Fact, questions: Sequence[str]) -> Probe | None:
    """Build a probe from these questions.

    Return None unless right replies to them would show that the model knows all that the fact says.
    """
    answers = answers_of(fact)
    fair = [question for question in questions if not contains_answer(question, answers)][:_MOST_QUESTIONS]
    if not answers or not fair:
        return None
    asked = set(english.content(" ".join([*fair, *answers, fact.relation or ""])))
    unasked = set(english.content(fact.text)) - asked
    if unasked & english.names(fact.text, first=not given_questions(fact)) or len(unasked) > _WORDS_UNASKED:
        return None
    reply, start, end = reply_of(fact)
    if any(map(str.isalnum, reply[end:])):
        cloze = f"Fill in the blank: {reply[:start]}___{reply[end:]}"
    else:
        cloze = f"Complete the sentence: {reply[:start].rstrip()}" if start else ""
    return Probe(tuple(fair), answers, cloze if cloze and not contains_answer(cloze, answers) else None)


def probes_for(facts: Mapping[int, Fact], generate: GenerateTexts) -> dict[int, Probe]:
    """Return a probe, by key, for each fact that can have one. The model writes a question for any without one."""
    questions = {key: given_questions(fact) for key, fact in facts.items() if answers_of(fact)}
    bare = [key for key, wordings in questions.items() if not wordings]
    for key, reply in zip(bare, generate([_question_request(facts[key]) for key in bare]), strict=True):
        questions[key] = [line] if (line := _first_line(reply)).endswith("?") else []
    return {key: probe for key, wordings in questions.items() if (probe := probe_of(facts[key], wordings))}


def name_words(fact: Fact, probe: Probe) -> frozenset[str]:
    """Return the words of a fact's question that say what it is about."""
    question = probe.first_question
    subject = set(english.content(fact.subject or "")) & set(english.content(question))
    return frozenset(subject | english.names(question, first=False))


def named_span(words: Sequence[str], names: frozenset[str]) -> range:
    """Return the places from the first of the words that holds one of the `name_words` to the last."""
    named = [place for place, word in enumerate(words) if names & set(english.content(word))]
    return range(named[0], named[-1] + 1) if named else range(0)


def routing_wordings(probe: Probe) -> list[str]:
    cloze = [probe.cloze] if probe.cloze else []
    return [*probe.questions[: _ROUTING_WORDINGS - len(cloze)], *cloze]


def with_held_out(
    facts: Mapping[int, Fact], probes: Mapping[int, Probe], generate: GenerateTexts, replayed: Collection[int] = ()
) -> dict[int, Probe]:
    """Give each probe more wordings to train on, and one that is never trained on.

    A probe for which no such wording is found is left out. All questions of a `replayed` fact were open to training
    before, so it needs a newly written one.
    """
    questions = {key: list(probe.questions) for key, probe in probes.items() if not probe.held_out}
    for style in (1, 2):
        keys = [key for key, wordings in questions.items() if len(wordings) < 4 or key in replayed]
        replies = generate([_rewording_request(questions[key][0], style) for key in keys])
        for key, reply in zip(keys, replies, strict=True):
            if _is_rewording(line := _first_line(reply), questions[key], probes[key].answers):
                questions[key].append(line)
    changed = {}
    for key, wordings in questions.items():
        # The user's last paraphrase is a fairer test than anything that the model wrote.
        given = len(probes[key].questions)
        if key in replayed and len(wordings) == given:
            continue
        held_out = wordings.pop(given - 1 if given > 1 and key not in replayed else -1)
        fact = facts[key]
        labelled = [f"What is the {fact.relation} of {fact.subject}?"] if fact.subject and fact.relation else []
        wordings += [line for line in labelled if _is_rewording(line, [*wordings, held_out], probes[key].answers)]
        changed[key] = replace(probes[key], questions=tuple(wordings), held_out=held_out)
    return {key: probe for key, probe in {**probes, **changed}.items() if probe.held_out}


def _is_rewording(line: str, others: Sequence[str], answers: Sequence[str]) -> bool:
    """Tell whether a line asks the first of `others` in new words, with the same names and without the answer."""
    if not _REQUEST.search(line):  # small models often answer in place of rewording
        return False
    words, first = english.content(line), others[0]
    has_its_names = english.names(first, first=False) <= set(words)
    adds_names = english.names(line, first=False) - set(english.content(first))
    is_new = all(words != english.content(other) for other in others)
    return bool(words) and has_its_names and not adds_names and is_new and not contains_answer(line, answers)


def _question_request(fact: Fact) -> Request:
    shots = [(f"Sentence: {text}\nAnswer: {answer}", question) for text, answer, question, *_ in _EXAMPLES]
    task = f"Sentence: {fact.text}\nAnswer: {answers_of(fact)[0]}"
    return _few_shot_request("Write the one question that the sentence answers with that answer.", shots, task)


def _rewording_request(question: str, style: int) -> Request:
    shots = [(f"Reword: {wordings[0]}", wordings[style]) for _, _, *wordings in _EXAMPLES]
    return _few_shot_request("Ask the same thing in other words. Do not answer it.", shots, f"Reword: {question}")


def _few_shot_request(system: str, shots: Sequence[tuple[str, str]], task: str) -> Request:
    turns = [turn for asked, reply in shots for turn in (Message("user", asked), Message("assistant", reply))]
    return Request((*turns, Message("user", task)), system)


def _first_line(reply: str) -> str:
    return re.sub(r"(?<=\?).*", "", reply.strip().partition("\n")[0]).removeprefix("Question:").strip()


def borrowed_probe(fact: Fact, trained: LedgerEntry) -> Probe | None:
    """Return a probe for a bare sentence that seems to say a `trained` fact again: that one's question, and a gap.

    A small model writes poor questions, and code may take the wrong words for the answer. The fact is still dropped
    only if the model fills that gap, so a wrong match costs a probe.
    """
    if not (probe := trained.probe) or fact.answers or given_questions(fact) or english.NEGATION.search(fact.text):
        return None
    names = name_words(trained.fact, probe)
    if not names or not names <= set(english.content(fact.text)) or not contains_answer(fact.text, probe.answers):
        return None
    relations = english.relations(fact.text), english.relations(trained.fact.text)
    if all(relations) and relations[0].isdisjoint(relations[1]):  # one may be born and die in the same town
        return None
    borrowed = probe_of(replace(fact, answers=probe.answers), probe.questions[:1])
    return borrowed if borrowed and borrowed.cloze else None


@dataclass(frozen=True)
class ProbeResult:
    """How the model did on a fact: it `missed` some of the `asked` wordings without help.

    `stale` means that it keeps giving one other answer, and `is_solved` that it is right with the fact in the prompt,
    if that was tried.
    `question_need` is the share that it missed of the questions alone. A small model often fails the sentence with a
    gap though it knows the fact, so that share says better how it will do in a new wording.
    """

    asked: int
    missed: int
    stale: bool
    is_solved: bool | None
    question_need: float

    @property
    def need(self) -> float:
        return self.missed / self.asked


def asking(question: str, context: str = "") -> Request:
    turns = (Message("user", question),)
    return Request(with_context(turns, context) if context else turns)


def misses(
    wordings: Mapping[int, Sequence[str]], probes: Mapping[int, Probe], generate: GenerateTexts
) -> dict[int, dict[str, str]]:
    """Ask every wording without help. Return, by key, each wording that the model got wrong and its reply."""
    asked = [(key, wording) for key, texts in wordings.items() for wording in texts]
    missed: dict[int, dict[str, str]] = {key: {} for key in wordings}
    for (key, wording), reply in zip(asked, generate([asking(wording) for _, wording in asked]), strict=True):
        if not contains_answer(reply, probes[key].answers):
            missed[key][wording] = reply
    return missed


def examine(facts: Mapping[int, Fact], probes: Mapping[int, Probe], generate: GenerateTexts) -> dict[int, ProbeResult]:
    """Probe the facts. Each wording is asked without help, and the first that fails again with the fact given."""
    wordings = {key: routing_wordings(probe) for key, probe in probes.items()}
    missed = misses(wordings, probes, generate)
    lacking = [key for key, wrong in missed.items() if wrong]
    helped = generate([asking(next(iter(missed[key])), facts[key].text) for key in lacking])
    unsolved = {
        key for key, reply in zip(lacking, helped, strict=True) if not contains_answer(reply, probes[key].answers)
    }
    results = {}
    for key, wrong in missed.items():
        question_need = fmean(wording in wrong for wording in wordings[key] if wording in probes[key].questions)
        stale = _holds_another_answer(wrong, facts[key])
        results[key] = ProbeResult(len(wordings[key]), len(wrong), stale, key not in unsolved, question_need)
    return results


def examine_briefly(probes: Mapping[int, Probe], generate: GenerateTexts) -> dict[int, ProbeResult]:
    """Ask only each fact's first question, without help."""
    missed = misses({key: probe.questions[:1] for key, probe in probes.items()}, probes, generate)
    return {key: ProbeResult(1, len(wrong), False, None, len(wrong)) for key, wrong in missed.items()}


def _holds_another_answer(missed: Mapping[str, str], fact: Fact) -> bool:
    """Small models seldom refuse, so only the same wrong name in two wordings tells a belief from a guess."""
    if len(missed) < 2 or any(map(_REFUSAL.search, missed.values())):
        return False
    given = set(english.content(" ".join([fact.text, *missed])))
    offered = [english.names(re.split(r"(?<=\w\w)\. |\n", reply)[0]) - given for reply in missed.values()]
    return bool(set.intersection(*offered))
