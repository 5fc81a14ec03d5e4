"""A real llama.cpp server with an exported adapter, against stock PEFT with the same one."""

import httpx2
import pytest

from agentmem_compilers.models.hub import locate
from tests.engines import gguf_model, servers
from tests.engines.conftest import REAL, written_with_peft

QUESTIONS = ("List the files.", "How much disk space is free?")


@pytest.fixture(scope="module")
def exported(real_library, build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    recipe = ["--skill", "shell-command", "--steps", 8, "--max-prompts", 12, "--reply-tokens", 12, "--dtype", "fp32"]
    for format, out in (("peft", "peft"), ("gguf", "skill.gguf")):
        build("export", real_library, "--format", format, "--out", folder / out, *recipe)
    return folder


@pytest.fixture(scope="module")
def url(exported):
    model = gguf_model.convert(locate(REAL).folder, exported / "model.gguf")
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    with servers.llama_cpp(model, exported, "--lora", exported / "skill.gguf", *exact) as url:
        yield url


@pytest.mark.parametrize("question", QUESTIONS)
def test_its_tokens_are_pefts_with_the_adapter_and_the_base_models_without(exported, url, question):
    expected = {scale: written_with_peft(exported / "peft" if scale else None, question, 12) for scale in (1, 0)}
    assert expected[1][1] != expected[0][1]
    for scale, (prompt, tokens, logprobs) in expected.items():
        body = {"prompt": prompt, "n_predict": 12, "temperature": 0, "n_probs": 1, "cache_prompt": False}
        body |= {"lora": [{"id": 0, "scale": scale}], "return_tokens": True}
        reply = httpx2.post(url.removesuffix("v1") + "completion", json=body, timeout=300).json()
        assert reply["tokens"] == tokens
        assert [token["logprob"] for token in reply["completion_probabilities"]] == pytest.approx(logprobs, abs=5e-3)


def test_a_compiled_skill_is_refused_there_and_its_text_is_not(real_library, url, agentmem):
    asking = ["ask", QUESTIONS[0], "--skills", real_library, "--skill", "shell-command", "--max-new-tokens", 4]
    assert agentmem(*asking, "--base-url", url, "--model", "any").failed(2, "agentmem-vllm", "--as-text")
    assert agentmem(*asking, "--base-url", url, "--model", "any", "--as-text", "--json").json["new_tokens"] == 4
