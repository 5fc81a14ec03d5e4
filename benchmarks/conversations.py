"""Memory from conversations. BEAM's users 6 to 9 and `notes/tuning.jsonl` were tuned on, and are not measured here."""

import os

from benchmarks import conversation_acts as acts
from benchmarks import conversation_answers as answers
from benchmarks import conversation_recall as recall
from benchmarks import conversation_speed as speed
from benchmarks import conversation_updates as updates
from benchmarks.harness import Bench

OURS = "agentmem.Memory"


def new_bench():
    return Bench("conversations", "HuggingFaceTB/SmolLM3-3B")


def finding(bench):
    beam = recall.Beam.of(bench, range(10, 16))
    found = {OURS: bench.measure(OURS, recall.ours, bench.out, beam)}
    found["encode-docs"] = bench.measure("encode-docs", recall.documents, bench.out, beam)
    found |= bench.measure("plain rivals", recall.plain_rivals, bench.out, beam)
    if "MEM0_PACKAGES" in os.environ:
        found["mem0ai"] = bench.measure("mem0ai", recall.mem0, bench.out, beam)
    return [*(recall.table(found, OURS, way) for way in found[OURS]), *acts.tables(bench, beam)]


def changing(bench):
    forms = {"as facts": False, "as turns": True}
    return updates.table({form: bench.measure(form, updates.updates, "test", turns) for form, turns in forms.items()})


def holding(bench):
    return updates.table(bench.measure("both hold", updates.both_hold))


def answering(bench):
    beam = recall.Beam.of(bench, (14, 15))  # the two with the fewest words
    written = bench.measure("written", answers.write, bench, beam)
    counts = [tuple(round(value) for value in written.values())]
    return [(tuple(written), counts), answers.table(bench.measure("answers", answers.answer, bench, beam))]


def timing(bench):
    bench.measure("a batch of 1,000", speed.storing, bench, 1000, 1000)
    bench.measure("one at a time", speed.storing, bench, 1, 200)
    bench.measure("search", speed.searching, bench)
    return speed.tables(bench.results)


if __name__ == "__main__":
    bench = new_bench()
    bench.show([*finding(bench), changing(bench), holding(bench), *timing(bench), *answering(bench)])
