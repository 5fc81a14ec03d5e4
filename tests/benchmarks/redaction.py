"""How many secrets redaction catches in held-out forms, and how many harmless values it changes in real logs."""

import re
import time

from agentmem_stores.privacy.redaction import redacted
from agentmem_stores.sources.trajectories.logs import SUFFIXES, LogReader
from tests.benchmarks.harness import Bench
from tests.benchmarks.held_out_secrets import ROWS
from tests.benchmarks.secret_rows import filled

SHORTEST_LEAK = 8
HARMLESS = {
    "hashes": r"\b(?=\w*\d)(?=\w*[a-f])[\da-f]{7,64}\b",
    "ids": r"\b(?:[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|(?:call|toolu|msg|req)_\w{8,}|(?=\w*\d)[A-Z][A-Z\d]{5,9})\b",
    "paths": r"(?<![\w:/.-])(?!/home/|/Users/)(?:/[\w.-]+){2,}",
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


def main():
    bench, held_out = Bench("redaction", "no model"), filled(ROWS, 0)
    texts, started = list(dict.fromkeys(real_texts(bench.data / "trajectories"))), time.perf_counter()
    pairs = [(text, redacted(text)) for text in texts]
    rate = sum(map(len, texts)) / (time.perf_counter() - started) / 1e6
    rows = [("secrets caught", len(held_out), sum(is_caught(*form) for form in held_out))]
    for kind, pattern in HARMLESS.items():
        values = [(value, value not in after) for text, after in pairs for value in re.findall(pattern, text)]
        changed = {value for value, is_changed in values if is_changed}
        rows.append((f"{kind} changed", len({value for value, _ in values}), len(changed)))
    bench.show([(("", "of", "count", "%"), [(*row, f"{100 * row[2] / row[1]:.1f}") for row in rows])])
    print(f"\n{rate:.1f} million characters a second, on {len(texts):,} texts")


if __name__ == "__main__":
    main()
