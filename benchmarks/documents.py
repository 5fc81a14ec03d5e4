"""Every figure for documents in docs/benchmarks.md, from one run."""

from dataclasses import dataclass, replace

from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.agent.setup import open_agent
from agentmem_compilers.memorilla.usage import DocumentUsage
from agentmem_compilers.models.decoding.local import LocalGenerator
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.workflows.evaluating.controls import Condition, evaluate
from agentmem_stores.collection.reading import WORD_WEIGHT, Collection
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.questions import QUESTION
from agentmem_stores.sources.records import read_records
from benchmarks import document_data as data
from benchmarks import document_speed as speed
from benchmarks.document_tables import tables
from benchmarks.harness import Bench, agentmem

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY_TOKENS = 32


@dataclass
class CachingWriter:
    """Answers each distinct prompt once. This saves time, since hybrid's prompts repeat those of the other modes."""

    writer: LocalGenerator
    replies: dict

    def check(self, request):
        self.writer.check(request)

    def write(self, requests, decoding, on_text=None):
        keys = [
            (request.turns, *(content_hash(part.float().cpu().numpy().tobytes()) for part in request.soft_tokens))
            for request in requests
        ]
        if new := {key: request for key, request in zip(keys, requests, strict=True) if key not in self.replies}:
            self.replies.update(zip(new, self.writer.write(list(new.values()), decoding), strict=True))
        return [self.replies[key] for key in keys]


def prepared(bench, source, part):
    """Encode a part of a data set. Returns its store, and its file of questions."""
    documents, questions = source(bench.data, part)
    store = bench.out / f"{source.__name__}-{part}"
    records = data.write_records(store.with_suffix(".jsonl"), documents)
    agentmem("encode-docs", records, "--out", store, "--encoder", speed.ENCODER)
    return store, data.write_records(store.with_suffix(".qa.jsonl"), questions)


def build(bench, name, source, *flags):
    """Build a module into the file `name`."""
    store, questions = prepared(bench, source, "train")
    run = agentmem(
        *("build-memorilla", store, "--qa", questions, "--out", bench.out / name, "--train-on-scoped"),
        "--model",
        bench.model,
        *flags,
    )
    return run.printed | {"seconds": run.seconds, "peak_bytes": run.peak_bytes}


def with_agent(bench, name, source, run, replies):
    store, questions = prepared(bench, source, "test")
    replying = {"max_new_tokens": REPLY_TOKENS, "batch_size": 8 if source is data.chats else 32}
    questions = read_records(questions, QUESTION).items
    settings = AgentOptions(docs=store, memorilla=bench.out / name, dtype=bench.dtype, **replying)
    with open_agent(settings, questions=questions) as agent:
        return {
            "questions": len(questions),
            "conditions": run(replace(agent, writer=CachingWriter(agent.writer, replies)), questions),
        }


def figures(condition):
    modes = [answer.labels.get("mode") for answer in condition.answers]
    timeless = {name: value for name, value in condition.summary().items() if name != "seconds"}
    return timeless | {"passed": condition.passed, "modes": {m: modes.count(m) for m in set(modes) if m}}


def asked(agent, questions, mode, wrong=False, **settings):
    memory = replace(agent.memories[0], mode=mode, wrong=wrong, options=DocumentUsage(**settings))
    return figures(Condition(list(replace(agent, memories=[memory]).ask_all(questions))))


def all_modes(agent, questions):
    """`eval --mode soft`, so that `wrong` is the control of the soft tokens."""
    soft = replace(agent, memories=[replace(agent.memories[0], mode="soft")])
    return {name: figures(condition) for name, condition in evaluate(soft, questions).conditions.items()}


def by_shortlist(agent, questions):
    variants = {"soft": ("soft",), "wrong": ("soft", True), "hybrid": ("hybrid",)}
    sizes = {"": None, ", no shortlist": 0}
    return {
        name + suffix: asked(agent, questions, *variants[name], shortlist=sizes[suffix])
        for name in variants
        for suffix in sizes
    }


def search(bench):
    """The test articles' questions, over the passages of all articles."""
    parts = {part: data.squad_articles(bench.data, part) for part in ("train", "tuning", "test")}
    records = data.write_records(bench.out / "squad.jsonl", [row for rows, _ in parts.values() for row in rows])
    agentmem("encode-docs", records, "--out", bench.out / "squad", "--encoder", speed.ENCODER)
    questions, found = parts["test"][1], {}
    with Collection(bench.out / "squad") as collection, Runtime(ModelSettings()) as runtime:
        retriever = Retriever(collection, runtime)
        retriever.load()
        for name, weight in (("search", WORD_WEIGHT), ("encoder alone", 0), ("words alone", 1)):
            hits = retriever.search([question["question"] for question in questions], 5, word_weight=weight)
            right = [
                [hit.passage.id in question["doc_ids"] for hit in ranked]
                for question, ranked in zip(questions, hits, strict=True)
            ]
            found[name] = {"top 1": sum(row[0] for row in right), "top 5": sum(map(any, right))}
    return {"questions": len(questions), "found": found}


def main():
    bench, replies = Bench("documents", MODEL), {}
    bench.measure("search", search, bench)
    for name, source, flags, runs in (
        ("reassigned", data.reassigned, (), [all_modes]),
        ("mix", data.mix, (), [all_modes]),
        ("chats", data.chats, (), [all_modes, by_shortlist]),
        ("chats-no-prior", data.chats, ("--cosine-weight", 0), [by_shortlist]),
    ):
        bench.measure(f"build {name}", build, bench, name, source, "--variant", "slots", *flags)
        for run in runs:
            bench.measure(f"{run.__name__} {name}", with_agent, bench, name, source, run, replies)
    bench.measure("encoding", speed.encoding, bench.out, bench.out / "squad")
    bench.measure("growth", speed.growth, bench.out)
    bench.measure("answering", speed.answering, bench.out, bench.out / "reassigned")
    bench.show(tables(bench.results))


if __name__ == "__main__":
    main()
