"""Stock transformers on the real model, with a skill attached and with one merged in."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from agentmem import attach
from tests.engines.conftest import REAL

QUESTION = "How much disk space is free?"


def test_an_attached_skill_writes_what_the_command_does(real_library, installed):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(REAL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(REAL),
    )
    with attach(model, tokenizer, real_library, skill="json-answer") as attached:
        batch = tokenizer.apply_chat_template(
            attached.messages(QUESTION), add_generation_prompt=True, return_tensors="pt"
        )
        skilled = model.generate(**batch, max_new_tokens=16)
    assert not torch.equal(skilled, model.generate(**batch, max_new_tokens=16))
    (answer,), _ = installed(
        "ask", QUESTION, "--skills", real_library, "--skill", "json-answer", "--max-new-tokens", 16
    )
    assert attached.reply(skilled[0, batch["input_ids"].shape[1] :]).text == answer["answer"]


def test_a_merged_model_keeps_the_adapter_through_bf16(real_library, installed, tmp_path):
    recipe = ["--skill", "shell-command", "--steps", 8, "--max-prompts", 12, "--reply-tokens", 12]
    (report,), _ = installed("export", real_library, "--format", "merged", "--out", tmp_path / "merged", *recipe)
    assert report["written"]["fidelity"] > 0.9
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype="auto").dtype == torch.bfloat16
