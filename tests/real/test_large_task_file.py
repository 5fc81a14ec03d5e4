"""A generated file of the shape and size of HotpotQA's training set: one line of 566 MB, with 90,447 tasks."""

import json
import sys

from benchmarks.harness import agentmem as measured
from tests.samples import write

TASKS, FILE_BYTES = 90_447, 566e6


def task(number):
    sentences = [
        f" Sentence {place} tells more about the mill, its river and those who owned it in turn." * 2
        for place in range(4)
    ]
    context = [[f"Page {number}-{page}", [f"Mill {number}-{page}.", *sentences]] for page in range(10)]
    question = {"_id": f"{number:024x}", "question": f"Who built mill {number}?", "answer": "The abbey"}
    return question | {"supporting_facts": [[context[0][0], 0]], "context": context, "level": "hard", "type": "bridge"}


def test_it_is_read_in_less_memory_than_its_size(tmp_path, capfd):
    with (path := tmp_path / "hotpot_train_v1.1.json").open("w") as file:
        file.writelines("[,"[number > 0] + json.dumps(task(number)) for number in range(TASKS))
        file.write("]")
    pool = write(tmp_path / "pool.yaml", "models:\n  - id: one\n  - id: other\n")
    size = path.stat().st_size
    run = measured("train-romem", path, "--pool", pool, "--out", tmp_path / "operators.safetensors", "--dry-run")
    path.unlink()
    assert size >= FILE_BYTES and run.printed["tasks"] == 10_000 and run.printed["estimated_calls"] > 0
    assert f"has {TASKS:,} tasks" in capfd.readouterr().err
    assert run.peak_bytes < size or sys.platform != "linux"
