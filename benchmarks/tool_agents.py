"""The agents of the tool-calling benchmarks: building each with default settings, and asking it as its client would."""

import gc
from dataclasses import dataclass, replace
from pathlib import Path

from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.agent.setup import open_agent
from agentmem_compilers.metrics import call_scores, is_exact_call
from agentmem_stores.sources.questions import SCORED_BESIDE_TOOLS
from agentmem_stores.sources.records import read_records
from benchmarks.harness import Bench, agentmem

PET_SHOP = Path(__file__).parents[1] / "tests/cases/petshop"
PROMPTS = {
    "voice": (
        "You are a voice assistant. Turn each request into one tool call, with the values in the user's own words."
    ),
    "bank": "You are a bank's assistant. Ask for what is missing, and confirm a transfer before you make it. Be brief.",
    "events": "You find events and sell tickets. Ask for what is missing, and confirm a purchase before you make it.",
    "petshop": (PET_SHOP / "petshop.txt").read_text(),
}
READ_ONLY = {
    "voice": "get_weather,search_creative_work,search_screenings",
    "bank": "check_balance",
    "events": "find_events,get_event_dates",
}
REPLY_TOKENS = 96


@dataclass(frozen=True)
class Case:
    """`variant` names the `flags` of its build, and `examples` takes the place of the data's own."""

    bench: Bench
    data: str
    model: str
    flags: tuple = ()
    variant: str = ""
    examples: Path | None = None

    def file(self, name):
        if self.data == "petshop":
            return PET_SHOP / {"train.jsonl": "logs.jsonl", "test.jsonl": "tests_logged.jsonl"}.get(name, name)
        return self.bench.data / "toolcalls" / self.data / name

    def with_flags(self, variant, *flags):
        return replace(self, variant=variant, flags=flags)

    @property
    def library(self):
        return self.bench.out / "-".join(filter(None, [self.model.rpartition("/")[2], self.data, self.variant]))

    def built(self):
        """The build's report, with its time and peak memory, and what a dry run had estimated."""

        def build():
            (prompt := self.bench.out / f"{self.data}.txt").write_text(PROMPTS[self.data])
            sources = ["--system-file", prompt, "--tools", self.file("tools.json")]
            sources += ["--examples", self.examples or self.file("train.jsonl")]
            sources += ["--read-only", READ_ONLY[self.data]] if self.data in READ_ONLY else []
            command = ["compile-skill", *sources, "--out", self.library, "--model", self.model, *self.flags]
            estimate, run = agentmem(*command, "--dry-run").printed, agentmem(*command)
            costs = {"seconds": run.seconds, "processor_seconds": run.processor_seconds, "peak_bytes": run.peak_bytes}
            return run.printed["skills"][0] | costs | {"estimate": estimate}

        return self.bench.measure(f"{self.library.name} build", build)

    def conversations(self, name="test.jsonl"):
        return read_records(self.file(name), SCORED_BESIDE_TOOLS).items

    def turns(self, calls=0):
        """The test turns, of whole conversations, until they hold so many calls; 0 is all."""
        turns = []
        for conversation in self.conversations():
            if not calls or sum(bool(turn.expected_calls) for turn in turns) < calls:
                turns += conversation.by_turn()
        return turns

    def compiled(self, name, questions):
        self.built()
        return self.bench.measure(f"{self.library.name} {name}", self._answers, questions, self.library)

    def as_text(self, name, questions):
        return self.bench.measure(f"{self.model} {self.data} {name} as text", self._answers, questions, None)

    def _answers(self, questions, library):
        gc.collect()  # the last model lies in reference cycles, and two large ones would not fit
        settings = AgentOptions(
            skills=library,
            system=PROMPTS[self.data],
            tools=self.file("tools.json"),
            max_new_tokens=REPLY_TOKENS,
            batch_size=64,
            model=self.model,
            dtype=self.bench.dtype,
        )
        with open_agent(settings, questions=questions) as agent:
            answers = list(agent.ask_all(questions))
            drafts = [answer.draft or (library and _draft(agent, answer.question)) for answer in answers]
        return [
            call_scores([(answer.tool_calls, answer.question.expected_calls or ())])
            | {"tokens": answer.prompt_tokens, "seconds": answer.seconds, "reply": answer.shown}
            | {"followed": answer.question.is_followed_by(answer.text), "called": bool(answer.tool_calls)}
            | (_guard_fields(answer, draft) if draft else {})
            for answer, draft in zip(answers, drafts, strict=True)
        ]


def _draft(agent, question):
    """What the skill would have written for a turn that its guard gave to the text."""
    (turn,) = agent.prepare([question])
    return agent.writer.write([turn.first.request], agent.decoding)[0]


def _guard_fields(answer, draft):
    return {
        "reason": answer.labels["compiled"]["reason"],
        "confidence": draft.confidence,
        "draft": draft.text,
        "tools": [call.name for call in draft.tool_calls],
        "agrees": is_exact_call(draft.tool_calls, answer.question.expected_calls or ()),
        "has_its_tools": [call.name for call in draft.tool_calls]
        == [call.name for call in answer.question.expected_calls or ()],
    }
