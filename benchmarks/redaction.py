"""How many secrets and names redaction catches, how many harmless values it changes, and how its time grows."""

import re
import time
import timeit

from agentmem_stores.privacy.redaction import redacted
from agentmem_stores.privacy.stand_ins import StandIns
from agentmem_stores.sources.trajectories.logs import SUFFIXES, LogReader
from benchmarks.harness import Bench
from benchmarks.held_out_secrets import ROWS
from benchmarks.names import name_rows
from benchmarks.secret_rows import filled

SHORTEST_LEAK = 8
HARMLESS = {
    "hashes": r"\b(?=\w*\d)(?=\w*[a-f])[\da-f]{7,64}\b",
    "ids": r"\b(?:[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|(?:call|toolu|msg|req)_\w{8,}|(?=\w*\d)[A-Z][A-Z\d]{5,9})\b",
    "paths": r"(?<![\w:/.-])(?!/home/|/Users/)(?:/[\w.-]+){2,}",
}
FEWER_ROWS, REPEATS = 2000, 5
GROWING = {
    "ids that start alike": '{{"user_id": "user-{0:06}", "plan": "free"}}\n',
    "new addresses among placeholders": "<email-{0}> wrote to person{0}@example.com\n",
    "a table whose rows look like its header": "name{0},token\n",
    "keys in settings": "SERVICE_{0}_TOKEN=a{0:06}Zq81xPw\n",
}


def is_caught(text, secret):
    """Whether no usable part of the secret is left. A part that also occurs elsewhere in the text does not count."""
    left, rest, size = redacted(text), text.replace(secret, " "), min(SHORTEST_LEAK, len(secret))
    stretches = (secret[start : start + size] for start in range(len(secret) - size + 1))
    return not any(stretch in left and stretch not in rest for stretch in stretches)


def real_texts(folder):
    logs = (path for path in folder.glob("*/**/*") if path.suffix in SUFFIXES and "sidecars" not in path.parts)
    for path in sorted(logs):
        for episode in LogReader(skip_bad=True).read(path):
            parts = (part for step in episode.steps for part in (step.text, step.arguments, step.result))
            yield from (str(part) for part in (episode.task, *parts) if part)


def with_stand_ins(text):
    (stand_ins := StandIns("seed")).learn(text)
    return stand_ins.text(text)


def growth_rows():
    """The least CPU time of several runs, at one size and at ten times that. Linear work has a ratio of 10."""

    def seconds(work, text):
        return min(timeit.repeat(lambda: work(text), timer=time.process_time, repeat=REPEATS, number=1))

    rows = []
    for title, row in GROWING.items():
        texts = ["".join(map(row.format, range(count))) for count in (FEWER_ROWS, 10 * FEWER_ROWS)]
        for way, work in (("placeholders", redacted), ("stand-ins", with_stand_ins)):
            small, large = (seconds(work, text) for text in texts)
            rows.append((title, way, f"{small:.3f}", f"{large:.2f}", f"{large / small:.1f}"))
    return rows


def main():
    bench, held_out = Bench("redaction", "no language model"), filled(ROWS, 0)
    texts, started = list(dict.fromkeys(real_texts(bench.data / "trajectories"))), time.perf_counter()
    pairs = [(text, redacted(text)) for text in texts]
    rate = sum(map(len, texts)) / (time.perf_counter() - started) / 1e6
    rows = [("secrets caught", len(held_out), sum(is_caught(*form) for form in held_out))]
    for kind, pattern in HARMLESS.items():
        values = [(value, value not in after) for text, after in pairs for value in re.findall(pattern, text)]
        changed = {value for value, is_changed in values if is_changed}
        rows.append((f"{kind} changed", len({value for value, _ in values}), len(changed)))
    sizes = (f"s, {count:,} rows" for count in (FEWER_ROWS, 10 * FEWER_ROWS))
    name_columns = ("", "texts", "distinct names", "patterns alone", "the model's pipeline", "ours")
    bench.show(
        [
            (("", "of", "count", "%"), [(*row, f"{100 * row[2] / row[1]:.1f}") for row in rows]),
            (("one text of", "gets", *sizes, "ratio"), growth_rows()),
            (name_columns, bench.measure("names", name_rows, bench.data)),
        ]
    )
    print(f"\n{rate:.1f} million characters a second, on {len(texts):,} texts")


if __name__ == "__main__":
    main()
