import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentmem_compilers.models.embedding.chunking import Chunker
from agentmem_compilers.models.embedding.encoder import Encoder
from agentmem_compilers.models.hub import locate
from agentmem_compilers.models.settings import ModelSettings
from agentmem_stores.sources.sections import Section

PIECES = [
    "word ",
    "The end. ",
    "\n",
    "\n\n",
    "# Heading\n",
    "- item\n",
    "```\n",
    "| a | b |\n",
    "東京",
    "😀",
    "x" * 300,
]


@pytest.fixture(scope="module")
def encoder(models):
    return Encoder(locate(str(models / "encoder")), ModelSettings(device="cpu"))


@given(
    st.lists(st.sampled_from(PIECES), max_size=80).map("".join),
    st.sampled_from(["", "Title", "A long title " * 40]),
    st.sampled_from(["", "passage: "]),
    st.booleans(),
)
def test_chunks_fit_the_encoder_and_hold_all_of_the_text(encoder, text, title, prompt, is_markdown):
    (chunks,) = Chunker(encoder, prompt, 256).split([(title, [Section.by_lines(text, is_markdown=is_markdown)])])
    for _, encoded in chunks:  # as the library wraps it, which for this encoder is in a chat template
        assert encoded in encoder.tokenizer.decode(
            encoder._model.preprocess([encoded], prompt)["input_ids"][0].tolist()
        )
    assert "".join("".join(chunk.text for chunk, _ in chunks).split()) == "".join(text.split())
    lines = text.split("\n")
    assert all(chunk.text.split("\n")[0].strip() in lines[int(chunk.place[1:]) - 1] for chunk, _ in chunks)


def test_an_encoder_s_own_prompts_are_used_and_a_cut_is_reported(models, tmp_path, encoder):
    shutil.copytree(models / "encoder", tmp_path / "prompted")
    encoder._model.save(str(tmp_path / "prompted"))
    config = tmp_path / "prompted/config_sentence_transformers.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"prompts": {"query": "q: ", "passage": "p: "}}))
    prompted = Encoder(locate(str(tmp_path / "prompted")), ModelSettings(device="cpu"), (notes := []).append)
    np.testing.assert_allclose(prompted.queries(["fox"]), encoder.queries(["fox"], "q: "), atol=1e-6)
    np.testing.assert_allclose(prompted.documents(["fox"]), encoder.queries(["fox"], "p: "), atol=1e-6)
    np.testing.assert_allclose(prompted.documents(["fox"], ""), encoder.queries(["fox"]), atol=1e-6)
    prompted.queries(["short", "long " * 200])
    assert "only the first 128 tokens of 1 text" in notes[-1].text
