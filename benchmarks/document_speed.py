"""How encoding and answering scale. The things that are compared take turns, so that a busy machine slows all alike."""

import json
import shutil
import time
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.agent.setup import open_agent
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import View
from benchmarks.document_data import write_records
from benchmarks.harness import agentmem, run_python

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_ROUNDS, _TIMED_QUESTIONS, _TIMED_TOKENS = 2, 20, 8
_BARE = """
import json, sys
from sentence_transformers import SentenceTransformer
model = SentenceTransformer(sys.argv[1], local_files_only=True)
print(json.dumps({"encoded": len(model.encode(json.load(open(sys.argv[2]))))}))
"""


def encoding(out, encoded):
    """Time a bare encoder against encode-docs, each as a whole process, on the chunks of the store `encoded`."""
    with Collection(encoded) as store:
        texts = [f"{passage.title}\n{passage.text}" for passage in store.passages(store.keys(View()))]
    (chunks := out / "chunks.json").write_text(json.dumps(texts))
    seconds = {"bare": [], "encode-docs": []}
    for _ in range(_ROUNDS):
        shutil.rmtree(out / "timed", ignore_errors=True)
        runs = (
            run_python("-c", _BARE, ENCODER, chunks),
            agentmem("encode-docs", encoded.with_suffix(".jsonl"), "--out", out / "timed", "--encoder", ENCODER),
        )
        for times, run in zip(seconds.values(), runs, strict=True):
            assert run.printed["encoded"] == len(texts)
            times.append(run.seconds)
    return {"chunks": len(texts), "seconds": seconds}


def encode_notes(out, count, store):
    notes = [{"id": f"n{n}", "text": f"Crate {n} is in bay {n * 7919 % 97}."} for n in range(count)]
    return agentmem("encode-docs", write_records(out / "notes.jsonl", notes), "--out", store, "--encoder", ENCODER)


def growth(out):
    """Peak memory at two sizes of store, then the cost of adding one document to the larger one's source file."""
    results = {}
    for count in (10_000, 100_000):
        shutil.rmtree(store := out / f"notes-{count}", ignore_errors=True)
        run = encode_notes(out, count, store)
        index_bytes = (store / "index.faiss").stat().st_size
        results[count] = {"seconds": run.seconds, "peak_bytes": run.peak_bytes, "index_bytes": index_bytes}

    def vector_files():
        return {(path, path.stat().st_mtime_ns) for path in [*store.glob("vectors/*"), store / "index.faiss"]}

    before, run = vector_files(), encode_notes(out, count + 1, store)
    written = sum(path.stat().st_size for path, _ in vector_files() - before)
    one_more = {"seconds": run.seconds, "encoded": run.printed["encoded"], "vector_bytes_written": written}
    return {"sizes": results, "one more": one_more}


def answering(out, module):
    """The median time of a whole answer, search included, one question at a time."""
    agents = {}
    with ExitStack() as stack:
        for count, modes in ((10, ("soft", "rag", "full")), (200, ("full",)), (10_000, ("soft", "rag", "hybrid"))):
            encode_notes(out, count, store := out / f"notes-{count}")
            settings = AgentOptions(docs=store, memorilla=module, max_new_tokens=_TIMED_TOKENS)
            agent = stack.enter_context(open_agent(settings))
            agent.writer.decoder.stop_tokens = set()
            agents |= {
                f"{mode}, {count:,}": (replace(agent, memories=[replace(agent.memories[0], mode=mode)]), count)
                for mode in modes
            }
        seconds, tokens = {name: [] for name in agents}, {}
        for number in range(_TIMED_QUESTIONS + 1):
            for name in sorted(agents, reverse=number % 2 == 1):
                agent, count = agents[name]
                started = time.perf_counter()
                tokens[name] = agent.ask(f"Which bay is crate {number * 487 % count} in?").prompt_tokens
                seconds[name] += [time.perf_counter() - started] if number else []
    return {
        name: {"seconds": median(times), "tokens": tokens[name], "n": len(times)} for name, times in seconds.items()
    }
