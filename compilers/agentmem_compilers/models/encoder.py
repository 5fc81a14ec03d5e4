"""A sentence encoder that cuts no text silently."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from agentmem_compilers.models.device import choose_device, out_of_memory_advice
from agentmem_compilers.models.locate import ModelFiles
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_stores.artifact import Array
from agentmem_stores.errors import ModelError, first_line


class Encoder:
    """Texts to unit vectors [N, width], with the encoder's own query and document prompts."""

    def __init__(self, files: ModelFiles, settings: ModelSettings, progress: Progress = silent) -> None:
        from sentence_transformers import SentenceTransformer

        self._progress = progress
        # Beside an endpoint, no decoder is loaded and so no turn on the GPU is held.
        device = "cpu" if settings.base_url else str(choose_device(settings.device))
        progress(Note(f"encoder: {files.identity.name} on {device}"))
        try:
            with out_of_memory_advice("use a smaller --encoder"):
                self._model = SentenceTransformer(
                    str(files.folder), device=device, trust_remote_code=settings.trust_remote_code
                )
        except (OSError, ValueError, ImportError) as error:
            raise ModelError(f"cannot load {files.identity.name} as an encoder: {first_line(error)}") from error

    def queries(self, texts: Sequence[str]) -> Array:
        return self._encode(self._model.encode_query, texts)

    def documents(self, texts: Sequence[str]) -> Array:
        return self._encode(self._model.encode_document, texts)

    def _encode(self, encode: Callable[..., Any], texts: Sequence[str]) -> Array:
        limit = self._model.max_seq_length
        lengths = map(len, self._model.tokenizer(list(texts), verbose=False)["input_ids"])
        if limit and (cut := sum(length > limit for length in lengths)):
            self._progress(Note(f"the encoder read only the first {limit} tokens of {cut} text(s)", warning=True))
        with out_of_memory_advice("use a smaller --encoder"):
            return np.asarray(encode(list(texts), normalize_embeddings=True, show_progress_bar=False), np.float32)
