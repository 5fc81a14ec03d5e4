"""Stored artifacts of every kind, damaged at random: a command works or gives one error line, never a traceback."""

import os
import random
import shutil
from pathlib import Path

import pytest

from agentmem_stores.artifact import encode_artifact, read_artifact
from tests.stores.test_formats import STORED

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "12"))
# Each sample maps to the commands, besides `inspect` and `verify`, that read it without a model.
ARTIFACTS = {
    "skill-2/lib": [],
    "documents-1/module.safetensors": [],
    "documents-1/store": ["inspect {} --ids", "forget {} zebra"],
    "facts-1/facts": ["inspect {} --ids", "rollback {}"],
    "guidelines-1/rules": ["export {} --all", "forget {} logs/more.jsonl"],
    "romem-1/operators.safetensors": [],
    "romem-1/bank": ["inspect {} --ids"],
}
ODD_VALUES = [None, -1, 1e99, "", "x", [], [[]], {}, {"name": 1}]


def with_other_bytes(path, rng):
    data = bytearray(path.read_bytes())
    if rng.random() < 0.2:
        del data[rng.randrange(len(data)) :]
    for place in rng.choices(used := [n for n, byte in enumerate(data) if byte], k=min(len(used), 8)) if data else ():
        data[place] = rng.randrange(256)
    path.write_bytes(data)


def with_another_field(path, rng):
    """Give one field of the manifest an odd value, under a valid checksum, as a faulty program would."""
    artifact = read_artifact(path)
    fields = holder = {
        name: value for name, value in artifact.manifest.items() if name not in ("checksum", "kind", "format")
    }
    while isinstance(inner := holder[name := rng.choice(sorted(holder))], dict) and inner and rng.random() < 0.7:
        holder = inner
    holder[name] = rng.choice(ODD_VALUES)
    path.write_bytes(encode_artifact(artifact.manifest["kind"], fields, artifact.tensors, artifact.manifest["format"]))


@pytest.mark.parametrize("stored", ARTIFACTS)
def test_damage_gives_one_error_line(agentmem, stored):
    target, refusals = Path("copy", Path(stored).name), 0
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        shutil.rmtree("copy", ignore_errors=True)
        shutil.copytree((STORED / stored).parent, "copy")
        path = rng.choice(
            sorted(file for file in [target, *target.rglob("*")] if file.is_file() and file.stat().st_size)
        )
        has_manifest = path.suffix == ".safetensors" and "adapter" not in path.name
        (with_another_field if has_manifest and seed % 2 else with_other_bytes)(path, rng)
        for line in ("inspect {}", "inspect {} --json", "verify {}", *ARTIFACTS[stored]):
            if (done := agentmem(*line.format(target).split())).code:
                refusals += done.failed(done.code)
    assert refusals
