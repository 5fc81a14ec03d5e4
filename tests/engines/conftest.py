import pytest

from agentmem_cli.main import run
from tests.real.conftest import installed  # noqa: F401

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Runs a command that must succeed, from a fixture of any scope."""
    cache = str(tmp_path_factory.mktemp("cache"))

    def call(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AGENTMEM_CACHE", cache)
            assert run([*map(str, arguments), "--quiet"]) == 0

    return call


@pytest.fixture(scope="session")
def real_library(build, tmp_path_factory, request):
    """Two example skills, briefly trained on the real model."""
    library, examples = tmp_path_factory.mktemp("real") / "lib", request.config.rootpath / "examples" / "skills"
    recipe = ["--steps", 16, "--max-prompts", 24, "--reply-tokens", 12, "--form", "compiled", "--dtype", "fp32"]
    build(
        "compile-skill",
        examples / "shell-command",
        examples / "json-answer",
        "--out",
        library,
        "--model",
        REAL,
        *recipe,
    )
    return library


def written_with_peft(adapter, question, count):
    """The prompt, and the tokens and log-probabilities that stock transformers and PEFT give with the adapter."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(REAL, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    turns = [{"role": "system", "content": "You are a helpful assistant."}, {"role": "user", "content": question}]
    inputs = AutoTokenizer.from_pretrained(REAL).apply_chat_template(
        turns, add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(
        **inputs, max_new_tokens=count, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    prompt = inputs["input_ids"][0].tolist()
    return prompt, output.sequences[0, len(prompt) :].tolist(), [float(s.log_softmax(-1).max()) for s in output.logits]
