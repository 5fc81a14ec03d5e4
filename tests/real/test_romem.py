"""Operators for a pool of an encoder-decoder and a decoder-only model, through the installed command."""

from pathlib import Path

import yaml

TASKS = Path(__file__).parents[2] / "examples/tasks.jsonl"
T5, MODEL = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
STEP = ["--question", "Who built the mill?", "--observation", "The abbey built it in 1204.", "--action", "The abbey"]


def test_a_mixed_pool_trains_and_a_new_model_reads_its_bank(installed):
    Path("pool.yaml").write_text(yaml.safe_dump([{"id": id, "description": "A small model."} for id in (T5, MODEL)]))
    tasks = TASKS.read_text().splitlines(keepends=True)
    Path("train.jsonl").write_text("".join(tasks[:12]))
    Path("test.jsonl").write_text("".join(tasks[-8:]))
    pool = ["--pool", "pool.yaml", "--answer-tokens", 12]
    training = ["train-romem", "train.jsonl", *pool, "--out", "ops.safetensors", "--model", MODEL, "--rounds", 1]
    (built,), _ = installed(*training)
    assert built["model_calls"] > 0
    assert all(built["rounds"][0]["draw_rate"].values())
    assert installed(*training)[0][0]["status"] == "unchanged"

    (scored,), _ = installed("eval", "--input", "test.jsonl", *pool, "--romem", "ops.safetensors", "--controls-only")
    scores = {name: figures["score"] for name, figures in scored["conditions"].items()}
    assert scores["memory"] > max(scores["none"], scores["wrong"])

    installed("romem", "write", "ops.safetensors", "bank", "--as", T5, *STEP)
    reader = ["--as", "new-model", "--description", "A 1B chat model."]
    (read,), _ = installed("romem", "read", "ops.safetensors", "bank", *reader, "Who built the mill?")
    assert "abbey" in read["text"].lower()
    assert [entry["writer"] for entry in read["entries"]] == [T5]
