"""Compiled agents on public tool-calling data, beside their text, their text with examples, and a LoRA."""

import json
import random
from dataclasses import dataclass, replace
from statistics import fmean

from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.agent.setup import open_agent
from agentmem_compilers.metrics import call_scores, wilson_interval
from agentmem_compilers.models.hub import locate
from agentmem_compilers.models.loading import load_chat
from agentmem_compilers.models.settings import ModelSettings
from agentmem_stores.sources.messages import calls_of
from agentmem_stores.sources.questions import SCORED_BESIDE_TOOLS
from agentmem_stores.sources.records import read_records
from benchmarks.harness import Bench, agentmem, percent

SMALL, LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-3.3-2b-instruct"
PROMPTS = {
    "voice": (
        "You are a voice assistant. Turn each request into one tool call, with the values in the user's own words."
    ),
    "bank": "You are a bank's assistant. Ask for what is missing, and confirm a transfer before you make it. Be brief.",
}
ROOM_FOR_A_LORA = 20_000_000
SHOWN_CONVERSATIONS = {"voice": 14, "bank": 2}
REPLY_TOKENS = 96


@dataclass(frozen=True)
class Case:
    """`turns` and `text_turns` limit the test turns of the compiled and the text conditions; 0 is all."""

    bench: Bench
    data: str
    model: str
    turns: int = 0
    text_turns: int = 0
    flags: tuple = ()
    variant: str = ""

    def file(self, name):
        return self.bench.data / "toolcalls" / self.data / name

    def measure(self, name, function, *arguments):
        return self.bench.measure(f"{self.model} {self.data} {name}", function, *arguments)

    def library(self, max_bytes):
        return self.bench.out / f"{self.model.rpartition('/')[2]}-{self.data}-{max_bytes}{self.variant}"

    def with_flags(self, variant, *flags):
        return replace(self, variant=f"-{variant}", flags=(*self.flags, *flags))

    def built(self, max_bytes):
        def build():
            (prompt := self.bench.out / f"{self.data}.txt").write_text(PROMPTS[self.data])
            sources = [
                "--system-file",
                prompt,
                "--tools",
                self.file("tools.json"),
                "--examples",
                self.file("train.jsonl"),
            ]
            out = ["--out", self.library(max_bytes), "--max-bytes", max_bytes]
            run = agentmem("compile-skill", *sources, *out, "--model", self.model, *self.flags)
            return run.printed["skills"][0] | {"seconds": run.seconds, "peak_bytes": run.peak_bytes}

        return self.measure(f"build {max_bytes}{self.variant}", build)

    def compiled(self, max_bytes):
        """Ask the compiled agent as its client would: with the whole prompt and every tool."""
        self.built(max_bytes)
        name = f"answers {max_bytes}{self.variant}"
        return self.measure(name, self._answers, PROMPTS[self.data], self.turns, self.library(max_bytes))

    def as_text(self):
        return self.measure("answers text", self._answers, PROMPTS[self.data], self.text_turns)

    def with_examples(self):
        return self.measure("answers examples", lambda: self._answers(self._prompt_with_examples(), self.text_turns))

    def _conversations(self, name):
        return read_records(self.file(name), SCORED_BESIDE_TOOLS).items

    def _answers(self, system, turns, library=None):
        questions = [turn for whole in self._conversations("test.jsonl") for turn in whole.by_turn()][: turns or None]
        settings = AgentOptions(
            skills=library,
            system=system,
            tools=self.file("tools.json"),
            max_new_tokens=REPLY_TOKENS,
            batch_size=64 if library else 16,
            model=self.model,
            dtype=self.bench.dtype,
        )
        with open_agent(settings, questions=questions) as agent:
            answers = list(agent.ask_all(questions))
        return [
            call_scores([(answer.tool_calls, answer.question.expected_calls)])
            | {"tokens": answer.prompt_tokens, "seconds": answer.seconds, "reply": answer.shown}
            for answer in answers
        ]

    def _prompt_with_examples(self):
        """Add training conversations to the prompt, in the model's call format and spread evenly over the tools."""
        form = load_chat(locate(self.model), ModelSettings())[0].tool_support.form
        by_tool = {}
        for line in random.Random(0).sample(lines := self.file("train.jsonl").read_text().splitlines(), len(lines)):
            messages = json.loads(line)["messages"]
            tools = frozenset(call["function"]["name"] for turn in messages for call in turn.get("tool_calls", ()))
            by_tool.setdefault(tools, []).append(messages)
        groups = sorted(by_tool.items(), key=lambda item: (-len(item[0]), sorted(item[0])))
        shown = [messages for row in zip(*(group for _, group in groups), strict=False) for messages in row]

        def rendered(turn):
            calls = calls_of(turn.get("tool_calls"))
            return f"{turn['role'].capitalize()}: {form.write(calls) if calls else turn['content']}"

        examples = ["\n".join(map(rendered, messages)) for messages in shown[: SHOWN_CONVERSATIONS[self.data]]]
        return "\n\n".join([PROMPTS[self.data], "Examples:", *examples])


def table(case, builds):
    """A compiled condition has a second row for the turns that the text conditions got, if those are fewer."""
    conditions = {"text": case.as_text(), "text with examples": case.with_examples()}
    for variant, max_bytes in builds:
        built, answers = variant.built(max_bytes), variant.compiled(max_bytes)
        conditions[name := f"{built['size']}{variant.variant}, {built['bytes']:,} bytes"] = answers
        if len(answers) > len(conditions["text"]):
            conditions[f"{name}, on the text's turns"] = answers[: len(conditions["text"])]
    header = (
        f"{case.model}, {case.data}",
        "calls",
        "right tool",
        "exact",
        "other turns",
        "no call",
        "tokens",
        "seconds",
    )
    return header, [(name, *_figures(answers)) for name, answers in conditions.items()]


def _figures(answers):
    def rate(name):
        if not (known := [answer[name] for answer in answers if answer[name] is not None]):
            return "-"
        return f"{percent(fmean(known))} ({'-'.join(map(percent, wilson_interval(sum(known), len(known))))})"

    calls, others = (sum(answer[name] for answer in answers) for name in ("call_turns", "other_turns"))
    tokens, seconds = (fmean(answer[name] for answer in answers) for name in ("tokens", "seconds"))
    return calls, rate("right_tool"), rate("exact_call"), others, rate("no_call"), f"{tokens:,.0f}", f"{seconds:.2f}"


def cases(bench):
    """With --large-steps, the larger model trains briefly on few examples, which a CPU can do in half an hour."""
    options, turns = bench.options, bench.options.large_turns
    brief = ("--steps", options.large_steps, "--batch-size", 4, "--max-prompts", 100, "--form", "compiled")
    return (
        Case(bench, "voice", bench.model, text_turns=options.text_turns),
        Case(bench, "bank", bench.model, text_turns=options.text_turns),
        Case(bench, "voice", LARGE, turns, turns, brief if options.large_steps else ()),
    )


def bank_lora(bank):
    """Force a LoRA. On the bank data the memory is too good to be beaten, so no build would choose one."""
    return bank.with_flags("only", "--form", "lora", "--steps", 150)


def new_bench():
    return Bench("tools", SMALL, **{"text-turns": 0, "large-turns": 150, "large-steps": 0})


if __name__ == "__main__":
    voice, bank, large = cases(bench := new_bench())
    bench.show(
        [
            table(voice, [(voice, ROOM_FOR_A_LORA), (voice, 9600)]),  # the first build also trains the second size
            table(bank, [(bank, 9600), (bank_lora(bank), ROOM_FOR_A_LORA)]),
            table(large, [(large, 9600), (large.with_flags("signatures", "--signatures"), 9600)]),
        ]
    )
