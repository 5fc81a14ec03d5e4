"""The embeddings API, answered by the sentence encoder."""

import base64
from typing import Any

from agentmem_compilers.models.runtime import Runtime
from agentmem_stores.errors import InputError

_MAX_INPUTS = 2048
_MAX_CHARACTERS_PER_TOKEN = 100  # a longer text is refused without being tokenized whole


def embeddings_of(body: dict[str, Any], runtime: Runtime) -> dict[str, Any]:
    """Call it on the thread that owns the models. A text that the encoder would cut is refused, as OpenAI does."""
    texts = [given] if isinstance(given := body.get("input"), str) else given
    if not isinstance(texts, list) or not 0 < len(texts) <= _MAX_INPUTS:
        raise InputError(f"input must be text, or a list of 1 to {_MAX_INPUTS:,} texts")
    if not all(isinstance(text, str) and text for text in texts):
        advice = "token ids belong to another tokenizer, so in LangChain set check_embedding_ctx_length=False"
        raise InputError(f"each input must be text that is not empty; {advice}")
    if (form := body.get("encoding_format") or "float") not in ("float", "base64"):
        raise InputError("encoding_format must be float or base64")
    encoder = runtime.encoder
    if body.get("dimensions") not in (None, encoder.width):
        raise InputError(f"dimensions must be {encoder.width}, the width of this encoder")
    max_tokens = encoder.room(encoder.document_prompt)
    lengths = encoder.count([text[: max_tokens * _MAX_CHARACTERS_PER_TOKEN] for text in texts])
    for index, (text, length) in enumerate(zip(texts, lengths, strict=True)):
        if length > max_tokens or len(text) > max_tokens * _MAX_CHARACTERS_PER_TOKEN:
            raise InputError(f"input[{index}] is longer than the encoder's {max_tokens:,} tokens; split it")
    vectors = encoder.fitted_documents(texts, encoder.document_prompt, 32).astype("<f4")
    rows = (base64.b64encode(row.tobytes()).decode() if form == "base64" else row.tolist() for row in vectors)
    return {
        "object": "list",
        "data": [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)],
        "model": runtime.files("encoder").identity.name,
        "usage": {"prompt_tokens": sum(lengths), "total_tokens": sum(lengths)},
    }
