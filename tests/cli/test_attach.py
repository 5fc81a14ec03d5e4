"""`agentmem.attach` on a model that the user loaded, against `ask`."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from agentmem import attach
from agentmem_stores.errors import ArtifactError, InputError
from tests import agents, tiny

TEXTS = ["Hi", "Why do cats purr all day?"]


@pytest.fixture
def loaded(models):
    return AutoModelForCausalLM.from_pretrained(models / "model"), AutoTokenizer.from_pretrained(models / "model")


def templated(tokenizer, system="You are a helpful assistant.", side="left"):
    tokenizer.padding_side = side
    chats = [[{"role": "system", "content": system}, {"role": "user", "content": text}] for text in TEXTS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")


def written(model, tokenizer, batch, **options):
    output = model.generate(**batch, max_new_tokens=8, pad_token_id=1, **options)
    return [
        text.strip()
        for text in tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    ]


def asked(agentmem, *flags):
    records = "".join(json.dumps({"question": text}) + "\n" for text in TEXTS)
    rows = agentmem("ask", "--input", "-", "--max-new-tokens", 8, "--json", *flags, stdin=records).rows
    return [row["answer"] for row in rows]


@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 7}], ids=str
)
def test_generate_writes_what_ask_does_and_the_model_is_left_as_it_was(built, agentmem, loaded, options):
    model, tokenizer = loaded
    bare = written(model.train(), tokenizer, batch := templated(tokenizer, "Be brief."))
    with attach(model, tokenizer, "lib", skill="zebra,refunds", system="Be brief."):
        skilled = written(model, tokenizer, batch, **options)
    assert bare != skilled == asked(agentmem, "--skills", "lib", "--skill", "zebra,refunds", "--system", "Be brief.")
    assert written(model, tokenizer, batch) == bare and "generate" not in vars(model)
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())


def test_text_that_stays_is_handed_over_and_a_prompt_without_it_is_refused(agentmem, quick, write, loaded):
    write("desk.md", "Be brief.\n\n## Hours\n\nWe open at dawn.\n")
    assert agentmem("compile-skill", "desk.md", "--out", "lib", "--pin", "Hours", *quick, "--form", "auto").code == 0
    with attach(*loaded, "lib") as attached:
        assert "at dawn" in attached.text and attached.messages("Hi")[0]["content"] == attached.system
        with pytest.raises(InputError, match="stays text"):
            written(*loaded, templated(loaded[1]))
        replies = [written(*loaded, batch) for batch in (attached.encode(TEXTS), templated(loaded[1], attached.system))]
    assert replies == [asked(agentmem, "--skills", "lib", "--skill", "desk")] * 2


def test_an_agent_that_is_a_lora_makes_its_calls(harbour, loaded, agentmem):
    assert "LoRA" in json.loads((harbour / "lib/sources/desk/report.json").read_text())["size"]
    with attach(*loaded, "lib") as attached:
        batch = attached.encode([agents.ASKING, agents.GREETING])
        output = loaded[0].generate(**batch, max_new_tokens=64, pad_token_id=1)
        calling, greeting = map(attached.reply, output[:, batch["input_ids"].shape[1] :])
    assert [(call.name, call.arguments) for call in calling.tool_calls] == [agents.TIDE_CALL]
    assert greeting.text == agentmem("ask", agents.GREETING, "--skills", "lib", "--json").json["answer"]


def test_what_would_lose_the_skill_is_refused(built, loaded, models):
    model, tokenizer = loaded
    other = AutoModelForCausalLM.from_pretrained(models / "other")
    with pytest.raises(ArtifactError, match="was made for"), attach(other, tokenizer, "lib", "zebra"):
        pass
    with pytest.raises(InputError, match="several skills"), attach(model, tokenizer, "lib"):
        pass
    with attach(model, tokenizer, "lib", "zebra"):
        with pytest.raises(InputError, match="on the left"):
            written(model, tokenizer, templated(tokenizer, side="right"))
        with pytest.raises(InputError, match="already"), attach(model, tokenizer, "lib", "refunds"):
            pass
        logits = model(torch.tensor([[5, 6]])).logits
    with attach(in_memory := tiny.model().eval(), tokenizer, "lib", "zebra"):
        assert torch.equal(in_memory(torch.tensor([[5, 6]])).logits, logits)


def test_importing_the_package_loads_no_torch():
    subprocess.run([sys.executable, "-c", "import sys, agentmem; assert 'torch' not in sys.modules"], check=True)
