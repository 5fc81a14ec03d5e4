"""Stored artifacts of every kind, damaged at random: a command works or gives one error line, never a traceback."""

import os
import random
import shutil
from pathlib import Path

import pytest

from agentmem_stores.artifact import encode_artifact, read_artifact
from tests.stores.test_formats import STORED

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "12"))
# Each artifact, and what reads it without a model besides `inspect` and `verify`.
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


def with_other_bytes(path, chance):
    data = bytearray(path.read_bytes())
    if chance.random() < 0.2:
        del data[chance.randrange(len(data)) :]
    for place in (
        chance.choices(used := [n for n, byte in enumerate(data) if byte], k=min(len(used), 8)) if data else ()
    ):
        data[place] = chance.randrange(256)
    path.write_bytes(data)


def with_another_field(path, chance):
    """Its checksum is made anew, as a faulty writer's would be."""
    artifact = read_artifact(path)
    fields = holder = {
        name: own for name, own in artifact.manifest.items() if name not in ("checksum", "kind", "format")
    }
    while isinstance(inner := holder[name := chance.choice(sorted(holder))], dict) and inner and chance.random() < 0.7:
        holder = inner
    holder[name] = chance.choice(ODD_VALUES)
    path.write_bytes(encode_artifact(artifact.manifest["kind"], fields, artifact.tensors, artifact.manifest["format"]))


@pytest.mark.parametrize("stored", ARTIFACTS)
def test_damage_gives_one_error_line(agentmem, stored):
    target, refusals = Path("copy", Path(stored).name), 0
    for seed in range(ROUNDS):
        chance = random.Random(seed)
        shutil.rmtree("copy", ignore_errors=True)
        shutil.copytree((STORED / stored).parent, "copy")
        path = chance.choice(
            sorted(own for own in [target, *target.rglob("*")] if own.is_file() and own.stat().st_size)
        )
        has_manifest = path.suffix == ".safetensors" and "adapter" not in path.name
        (with_another_field if has_manifest and seed % 2 else with_other_bytes)(path, chance)
        for line in ("inspect {}", "inspect {} --json", "verify {}", *ARTIFACTS[stored]):
            if (done := agentmem(*line.format(target).split())).code:
                refusals += done.failed(done.code)
    assert refusals
