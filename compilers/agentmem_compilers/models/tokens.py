"""Counting tokens, with or without a tokenizer."""

import re
from collections.abc import Callable

from agentmem_compilers.models.runtime import Runtime

_PIECE = re.compile(r"[A-Z]?[a-z]{1,4}|[A-Z]{1,2}| (?=[ \d])|[^ ]", re.ASCII)


def estimate_tokens(text: str) -> int:
    """Estimate on the high side: four letters make a token, and so does each digit, sign, and byte outside ASCII."""
    return len(_PIECE.findall(text)) + len(text.encode(errors="replace")) - len(text)


def reader_count(runtime: Runtime) -> Callable[[str], int]:
    """Return the answering model's token counter, or the estimate for a server, which does not share its tokenizer."""
    return (lambda text: len(runtime.decoder.chat.encode_text(text))) if runtime.settings.is_local else estimate_tokens


def token_counter(runtime: Runtime, is_reader: bool = False) -> Callable[[str], int]:
    """Like `reader_count`, but it loads only a tokenizer, and estimates if no model was named.

    `is_reader` says that the runtime's model reads the guidelines, so even the default model's tokenizer is used.
    """
    if not runtime.settings.is_local or not (runtime.settings.model or is_reader):
        return estimate_tokens
    from agentmem_compilers.models.loading import load_chat

    chat = load_chat(runtime.files("model"), runtime.settings)[0]
    return lambda text: len(chat.encode_text(text))
