"""A sentence encoder that cuts no text silently."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from agentmem_compilers.models.cpu_kernels import use_int8, use_onednn
from agentmem_compilers.models.device import choose_device, choose_dtype, out_of_memory_advice
from agentmem_compilers.models.locate import ModelFiles
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_stores.artifact import Array
from agentmem_stores.errors import ModelError, first_line

_MOST_CHARACTERS_A_TOKEN = 100


class Encoder:
    """Texts to unit vectors [N, width]. A `prompt` of None is the encoder's own for queries or for documents."""

    def __init__(self, files: ModelFiles, settings: ModelSettings, progress: Progress = silent) -> None:
        from sentence_transformers import SentenceTransformer

        self._progress, self._turn = progress, threading.Lock()  # a tokenizer that pads serves one thread at a time
        # Beside an endpoint, no decoder is loaded and so no turn on the GPU is held.
        self.device = choose_device(settings.device if settings.is_local else "cpu")
        progress(Note(f"encoder: {files.identity.name} on {self.device}"))
        try:
            with out_of_memory_advice("use a smaller --encoder"):
                self._model = SentenceTransformer(
                    str(files.folder),
                    device=str(self.device),
                    trust_remote_code=settings.trust_remote_code,
                    model_kwargs=None
                    if settings.dtype in ("auto", "int8")
                    else {"dtype": choose_dtype(settings.dtype, self.device)},
                )
        except (OSError, ValueError, ImportError) as error:
            raise ModelError(f"cannot load {files.identity.name} as an encoder: {first_line(error)}") from error
        if settings.int8_encoder and not use_int8(self._model):
            progress(Note("the encoder runs in 8 bits only from fp32 on an x86 CPU, so it runs as it is", warning=True))
        use_onednn(self._model)
        self.limit: int = self._model.max_seq_length or 2**31
        self._rooms: dict[str, int] = {}
        self.query_prompt = self._own_prompt("query")
        self.document_prompt = self._own_prompt("document", "passage", "corpus")

    @cached_property
    def width(self) -> int:
        return int(self.queries(["width"]).shape[1])

    @cached_property
    def tokenizer(self) -> Any:
        """A copy for counting. The encoder's own truncates and pads, and so would make any text seem to fit."""
        from tokenizers import Tokenizer

        own = self._model.tokenizer
        copy = Tokenizer.from_str(getattr(own, "backend_tokenizer", own).to_str())
        copy.no_truncation()
        copy.no_padding()
        return copy

    def count(self, texts: Sequence[str]) -> list[int]:
        """Tokens of each text, without the special ones around it."""
        return [len(encoded) for encoded in self.tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]

    def room(self, prompt: str) -> int:
        """How many tokens of text fit beside this prompt, the special tokens, and any chat template around them."""
        if prompt not in self._rooms:
            with self._turn:
                wrapped = self._model.preprocess(["a"], prompt=prompt)["input_ids"].numel()
            self._rooms[prompt] = self.limit - wrapped + self.count(["a"])[0]
        return self._rooms[prompt]

    def queries(self, texts: Sequence[str], prompt: str | None = None) -> Array:
        prompt = self.query_prompt if prompt is None else prompt
        texts = [text[: _MOST_CHARACTERS_A_TOKEN * self.limit] for text in texts]  # a huge one is not tokenized whole
        self._report_cuts(texts, prompt)
        return self._encode(self._model.encode_query, texts, prompt, 32)

    def documents(self, texts: Sequence[str], prompt: str | None = None) -> Array:
        prompt = self.document_prompt if prompt is None else prompt
        self._report_cuts(texts, prompt)
        return self.fitted_documents(texts, prompt, 32)

    def fitted_documents(self, texts: Sequence[str], prompt: str, batch_size: int) -> Array:
        """For texts that are known to fit."""
        return self._encode(self._model.encode_document, texts, prompt, batch_size)

    def _own_prompt(self, *names: str) -> str:
        return next(filter(None, map(self._model.prompts.get, (*names, self._model.default_prompt_name or ""))), "")

    def _report_cuts(self, texts: Sequence[str], prompt: str) -> None:
        room = self.room(prompt)
        if cut := sum(length > room for length in self.count(texts)):
            self._progress(Note(f"the encoder read only the first {self.limit} tokens of {cut} text(s)", warning=True))

    def _encode(self, encode: Callable[..., Any], texts: Sequence[str], prompt: str, batch_size: int) -> Array:
        with self._turn, out_of_memory_advice("lower --batch-size or use a smaller --encoder"):
            vectors = np.asarray(
                encode(list(texts), prompt=prompt, batch_size=batch_size, show_progress_bar=False), np.float32
            )
        if not np.isfinite(vectors).all():
            raise ModelError("the encoder gave values that are not finite; use another --encoder or --device")
        unit: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
        return unit
