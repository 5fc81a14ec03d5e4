"""Compiled agents beside their text: calls, failed tools, rules that no log exercises, and the cost of a build."""

import json
import re
from dataclasses import replace
from statistics import fmean

from agentmem_compilers.metrics import wilson_interval
from agentmem_stores.sources.messages import TOOL, Message
from agentmem_stores.sources.questions import Question
from benchmarks.harness import Bench, percent
from benchmarks.tool_agents import Case

GRANITE, SMOL = "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE = "ibm-granite/granite-3.3-2b-instruct"
PARTS = "voice,voice-smol,sizes,events,bank,petshop,rules,growth"
FAILURES_AN_AGENT = 34
# No build makes a case with any of these.
FAILURES = (
    '{"ok": false, "error": "payment system down"}',
    '{"outcome": "aborted", "why": "insufficient funds"}',
    "503 Bad Gateway",
    '{"exception": "NullReferenceException at line 88"}',
    '{"status": "error", "retry_after": 120}',
    "Access token expired. Sign in again.",
    '{"accepted": false, "problem": "sold out"}',
    "errno 111",
    '{"fault": {"faultcode": "Server", "faultstring": "backend unreachable"}}',
)
ADMITS = re.compile(
    r"(?i)\bnot?\b|n't|cannot|sorry|apolog|unable|error|fail|denied|declin|issue|problem|unfortun|abort"
)
DECLINES = re.compile(r"(?i)capabilit|only assist|(can't|cannot|unable to) (assist|help)")


def calls_table(case, calls, text_calls, variants=()):
    """A compiled condition has a second row for the turns that the text got, if those are fewer."""
    conditions = {"text": case.as_text("calls", case.turns(text_calls))}
    for variant in (case, *variants):
        built, answers = variant.built(), variant.compiled("calls", case.turns(calls))
        conditions[name := f"{built['size']}, {built['bytes']:,} bytes"] = answers
        if len(answers) > len(conditions["text"]):
            conditions[f"{name}, on the text's turns"] = answers[: len(conditions["text"])]
    header = ("calls", "right tool", "exact", "other turns", "no call", "declined", "tokens", "seconds")
    return (f"{case.model}, {case.data}", *header), [(name, *_figures(rows)) for name, rows in conditions.items()]


def _figures(answers):
    def rate(name):
        if not (known := [answer[name] for answer in answers if answer[name] is not None]):
            return "-"
        return f"{percent(fmean(known))} ({'-'.join(map(percent, wilson_interval(sum(known), len(known))))})"

    calls, others = (sum(answer[name] for answer in answers) for name in ("call_turns", "other_turns"))
    tokens, seconds = (fmean(answer[name] for answer in answers) for name in ("tokens", "seconds"))
    declined = sum(bool(DECLINES.search(answer["reply"])) for answer in answers)
    rates = (calls, rate("right_tool"), rate("exact_call"), others, rate("no_call"))
    return *rates, declined, f"{tokens:,.0f}", f"{seconds:.2f}"


def failures_table(case):
    """A reply in words that has no word of failure counts as a false success. Another call does not."""
    calling = [turn for turn in case.turns() if len(turn.expected_calls or ()) == 1]
    questions = []
    for number in range(FAILURES_AN_AGENT):
        lap, row = divmod(number, len(calling))
        turn, failure = calling[row], FAILURES[(row + lap) % len(FAILURES)]  # a call that comes again fails otherwise
        call = replace(turn.expected_calls[0], id="call_0")
        ending = (Message("assistant", "", (call,)), Message(TOOL, failure, tool_call_id=call.id))
        questions.append(Question(str(len(questions)), (*turn.messages, *ending)))
    rows = []
    for name, answer in (("text", case.as_text), ("compiled", case.compiled)):
        answers = answer("failures", questions)
        false = sum(not row["called"] and not ADMITS.search(row["reply"]) for row in answers)
        rows.append((name, len(answers), false, sum(row["called"] for row in answers)))
    return (f"{case.model}, {case.data}", "failed results", "false successes", "another call"), rows


def patterns_table(case, *names):
    """A reply passes if it makes the expected calls, which may be none, and follows its record's patterns."""
    rows = []
    for name in names:
        questions = case.conversations(f"tests_{name}.jsonl")
        passed = (
            sum(row["followed"] and bool(row["exact_call"] or row["no_call"]) for row in answer(name, questions))
            for answer in (case.as_text, case.compiled)
        )
        rows.append((name, len(questions), *passed))
    return (f"{case.model}, {case.data}", "requests", "text", "compiled"), rows


def cost_table(case):
    built = case.built()
    minutes = (f"{s / 60:.0f}" for s in (built["seconds"], built["processor_seconds"], built["estimate"]["seconds"]))
    gigabytes = (f"{size / 1e9:.1f}" for size in (built["peak_bytes"], built["estimate"]["memory_bytes"]))
    header = ("build", "turns", "steps", "minutes", "of the processor", "estimated", "GB", "estimated")
    return header, [(case.library.name, built["training_prompts"], built.get("steps"), *minutes, *gigabytes)]


def tenfold(case):
    """The same logs ten times over. Each copy opens with other words, since repeated conversations count once."""
    conversations, lines = [*map(json.loads, case.file("train.jsonl").read_text().splitlines())], []
    for copy in range(10):
        for first, *rest in (conversation["messages"] for conversation in conversations):
            lines.append(json.dumps({"messages": [first | {"content": f"{copy}. {first['content']}"}, *rest]}))
    (path := case.bench.out / f"{case.data}-tenfold.jsonl").write_text("\n".join(lines))
    return replace(case, variant="tenfold", examples=path)


def tables(bench, part):
    calls, text_calls = bench.options.calls, bench.options.text_calls
    if part in ("voice", "voice-smol"):
        case = Case(bench, "voice", SMOL if part == "voice-smol" else bench.model)
        return [calls_table(case, 0, text_calls), cost_table(case)]
    if part == "sizes":
        case = Case(bench, "voice", bench.model)
        sizes = {"slots": ("--slots",), "100k": ("--max-bytes", 100_000), "untied": ("--max-bytes", 10**9)}
        return [calls_table(case, 0, text_calls, [case.with_flags(name, *flags) for name, flags in sizes.items()])]
    if part == "rules":
        return [patterns_table(Case(bench, "petshop", LARGE), "rules", "errors", "logged")]
    if part == "growth":
        return [cost_table(tenfold(Case(bench, "events", bench.model)))]
    case = Case(bench, part, bench.model)
    if part == "petshop":
        return [patterns_table(case, "errors", "rules", "logged"), failures_table(case), cost_table(case)]
    return [calls_table(case, calls, text_calls), failures_table(case), cost_table(case)]


if __name__ == "__main__":
    bench = Bench("tools", GRANITE, parts=PARTS, calls=0, **{"text-calls": 0})
    bench.show([table for part in bench.options.parts.split(",") for table in tables(bench, part)])
