"""The size of a library of skills, against the same skills as KV caches or as LoRA adapters. No weights are needed."""

from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from agentmem_compilers.skill.model.reader import random_reader, reader_layers
from agentmem_stores.artifact import decode_artifact
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.skill_file import MEMORY_WIDTH, SLOTS, encode_reader, encode_skill
from benchmarks.gpu import QWEN3

SKILLS, SKILL_TOKENS, BF16_BYTES, WIDEST_KEY = 100, 90, 2, 1024
ATTENTION_LORA = {"r": 16, "lora_alpha": 32, "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}


def sizes(model):
    shapes = {f"Qwen3-{size}'s shape": _bytes(config) for size, config in QWEN3.items()}
    return {model.rpartition("/")[2]: _bytes(AutoConfig.from_pretrained(model)), **shapes}


def _bytes(config):
    """Our size is that of real files, with the widest key that a skill can have, plus the index of those keys."""
    identity, depth = ModelIdentity("an-organisation/a-model-Instruct", "0" * 64), config.num_hidden_layers
    tensors = random_reader(config.hidden_size, reader_layers(depth))
    reader = encode_reader(tensors, {"model": identity, "encoder": identity}, None)
    skill = encode_skill(
        "a-skill",
        np.ones((SLOTS, MEMORY_WIDTH), np.float32),
        key := np.ones(WIDEST_KEY, np.float32),
        decode_artifact(reader, Path("reader")),
        threshold=0.5,
        fidelity=0.5,
        source_hash="0" * 64,
        inputs_hash="0" * 64,
    )
    with torch.device("meta"):
        adapted = get_peft_model(AutoModelForCausalLM.from_config(config), LoraConfig(**ATTENTION_LORA))
    return {
        "ours": len(reader) + SKILLS * (len(skill) + key.nbytes),
        "kv": SKILLS * SKILL_TOKENS * depth * 2 * config.num_key_value_heads * config.head_dim * BF16_BYTES,
        "lora": SKILLS * adapted.get_nb_trainable_parameters()[0] * BF16_BYTES,
    }
