"""Comparing texts: by the vectors of a sentence encoder or of the language model, or with a reranker."""

import re
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from agentmem_compilers.models.device import choose_device, choose_dtype, out_of_memory_advice
from agentmem_compilers.models.embedding.calibration import unit
from agentmem_compilers.models.hub import ModelFiles, without_bars
from agentmem_compilers.models.kernels.cpu import use_int8, use_onednn
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_stores.artifact import Array
from agentmem_stores.errors import ModelError, first_line

_MAX_CHARACTERS_PER_TOKEN = 100
_RANK_OFFSET = 10  # the larger it is, the less the first ranks outweigh the rest
_POOLED_TEXTS = 16  # in one pass of the decoder
_POOLED_TOKENS = 512
# These encoders' model cards give prompts for queries and documents that their files do not. A folder has no owner.
_KNOWN_PROMPTS = {
    r"(intfloat/)?(multilingual-)?e5-(small|base|large)(-v2)?": ("query: ", "passage: "),
    r"(baai/)?bge-(small|base|large)-en(-v1\.5)?": ("Represent this sentence for searching relevant passages: ", ""),
    r"(nomic-ai/)?nomic-embed-text-v1(\.5)?": ("search_query: ", "search_document: "),
}


def _placement(settings: ModelSettings) -> tuple[torch.device, dict[str, Any]]:
    """Return an encoder's device, and the arguments that set its precision. Only on CUDA does it keep its own.

    If the language model runs elsewhere, that may be what fills the GPU. The default is then the CPU.
    """
    device = choose_device("cpu" if settings.device == "auto" and not settings.is_local else settings.device)
    keeps_its_own = device.type == "cuda" and settings.dtype in ("auto", "int8")
    return device, {} if keeps_its_own else {"dtype": choose_dtype(settings.dtype, device)}


class Encoder:
    """Turns texts into unit vectors [N, width], and warns whenever it cuts one.

    A `prompt` of None means the one that the encoder's own files give for queries or documents. A new store takes
    the `advised_prompts`, which are also known for some encoders whose files give none.
    """

    def __init__(self, files: ModelFiles, settings: ModelSettings, progress: Progress = silent) -> None:
        from sentence_transformers import SentenceTransformer

        self._progress, self._lock = progress, threading.Lock()  # a tokenizer that pads serves one thread at a time
        self.device, precision = _placement(settings)
        progress(Note(f"encoder: {files.identity.name} on {self.device}"))
        try:
            with out_of_memory_advice("use a smaller --encoder"), without_bars():
                self._model = SentenceTransformer(
                    str(files.folder),
                    device=str(self.device),
                    trust_remote_code=settings.trust_remote_code,
                    model_kwargs=precision,
                )
        except (OSError, ValueError, ImportError) as error:
            raise ModelError(f"cannot load {files.identity.name} as an encoder: {first_line(error)}") from error
        if settings.int8_encoder and not use_int8(self._model):
            progress(Note("the encoder runs in 8 bits only from fp32 on an x86 CPU, so it runs as it is", warning=True))
        use_onednn(self._model)
        self.limit: int = self._model.max_seq_length or 2**31
        self._room_by_prompt: dict[str, int] = {}
        self.query_prompt = self._default_prompt("query")
        self.document_prompt = self._default_prompt("document", "passage", "corpus")
        own = self.query_prompt, self.document_prompt
        known = (prompts for name, prompts in _KNOWN_PROMPTS.items() if re.fullmatch(name, files.identity.name.lower()))
        self.advised_prompts = own if any(own) else next(known, own)

    @cached_property
    def width(self) -> int:
        return int(self.queries(["width"]).shape[1])

    @cached_property
    def tokenizer(self) -> Any:
        """A copy of the tokenizer for counting. The original truncates and pads, so any text would seem to fit."""
        from tokenizers import Tokenizer

        original = self._model.tokenizer
        copy = Tokenizer.from_str(getattr(original, "backend_tokenizer", original).to_str())
        copy.no_truncation()
        copy.no_padding()
        return copy

    def count(self, texts: Sequence[str]) -> list[int]:
        """Count each text's tokens, without the special tokens around it."""
        return [len(encoded) for encoded in self.tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]

    def token_vectors(self, texts: Sequence[str]) -> list[Array]:
        """Each text's rows [T, E] of the table of input embeddings, centred and of unit length."""
        table, mean = self._token_table
        encoded = self.tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [unit((table[text.ids[: self.limit]].float() - mean).cpu().numpy()) for text in encoded]

    @cached_property
    def _token_table(self) -> tuple[torch.Tensor, torch.Tensor]:
        kinds = torch.nn.Embedding | torch.nn.EmbeddingBag
        table = next(module for module in self._model.modules() if isinstance(module, kinds)).weight.detach()
        return table, table.mean(dim=0, dtype=torch.float32)

    def room(self, prompt: str) -> int:
        """How many tokens of text fit beside this prompt, the special tokens, and any chat template around them."""
        if prompt not in self._room_by_prompt:
            with self._lock:
                wrapped = self._model.preprocess(["a"], prompt=prompt)["input_ids"].numel()
            self._room_by_prompt[prompt] = self.limit - wrapped + self.count(["a"])[0]
        return self._room_by_prompt[prompt]

    def queries(self, texts: Sequence[str], prompt: str | None = None) -> Array:
        prompt = self.query_prompt if prompt is None else prompt
        texts = [text[: _MAX_CHARACTERS_PER_TOKEN * self.limit] for text in texts]  # spares tokenizing a huge text
        self._report_cuts(texts, prompt)
        return self._encode(self._model.encode_query, texts, prompt, 32)

    def documents(self, texts: Sequence[str], prompt: str | None = None) -> Array:
        prompt = self.document_prompt if prompt is None else prompt
        self._report_cuts(texts, prompt)
        return self.fitted_documents(texts, prompt, 32)

    def fitted_documents(self, texts: Sequence[str], prompt: str, batch_size: int) -> Array:
        """Like `documents`, for texts that are known to fit, and so need not be counted."""
        return self._encode(self._model.encode_document, texts, prompt, batch_size)

    def _default_prompt(self, *names: str) -> str:
        return next(filter(None, map(self._model.prompts.get, (*names, self._model.default_prompt_name or ""))), "")

    def _report_cuts(self, texts: Sequence[str], prompt: str) -> None:
        room = self.room(prompt)
        if cut := sum(length > room for length in self.count(texts)):
            self._progress(Note(f"the encoder read only the first {self.limit} tokens of {cut} text(s)", warning=True))

    def _encode(self, encode: Callable[..., Any], texts: Sequence[str], prompt: str, batch_size: int) -> Array:
        with self._lock, out_of_memory_advice("lower --batch-size or use a smaller --encoder"):
            vectors = np.asarray(
                encode(list(texts), prompt=prompt, batch_size=batch_size, show_progress_bar=False), np.float32
            )
        if not np.isfinite(vectors).all():
            raise ModelError("the encoder gave values that are not finite; use another --encoder or --device")
        return unit(vectors)


class Reranker:
    """A cross-encoder, which scores each search hit together with the query."""

    def __init__(self, files: ModelFiles, settings: ModelSettings) -> None:
        from sentence_transformers import CrossEncoder
        from transformers import AutoConfig

        (device, precision), remote_code = _placement(settings), settings.trust_remote_code
        try:
            kinds = AutoConfig.from_pretrained(files.folder, trust_remote_code=remote_code).architectures or ()
            if not any(kind.endswith(("ForSequenceClassification", "ForCausalLM")) for kind in kinds):
                raise ValueError("it has no head that scores a pair")  # loading would add a random head
            with without_bars():
                self._model = CrossEncoder(
                    str(files.folder), device=str(device), trust_remote_code=remote_code, model_kwargs=precision
                )
        except (OSError, ValueError, ImportError) as error:
            raise ModelError(f"cannot load {files.identity.name} as a reranker: {first_line(error)}") from error
        use_onednn(self._model)

    def fused(self, query: str, texts: Sequence[str]) -> list[float]:
        """Score texts from 0 to 1 by reciprocal rank fusion of their given order, best first, and the model's order."""
        with out_of_memory_advice("use a smaller --reranker"):
            scores = np.asarray(self._model.predict([(query, text) for text in texts], show_progress_bar=False))
        ranks = np.argsort(np.argsort(-scores.reshape(len(texts), -1)[:, -1], kind="stable")).tolist()
        return [sum(_RANK_OFFSET / (_RANK_OFFSET + rank) for rank in pair) / 2 for pair in enumerate(ranks)]


@torch.no_grad()
def mean_hidden_states(decoder: Decoder, texts: Sequence[str], progress: Progress) -> Array:
    """Vectors [N, D] from the language model itself: the mean final hidden state over each text's tokens."""
    limit = min(_POOLED_TOKENS, decoder.context - 1)
    encoded = [decoder.chat.encode_text(text or " ") for text in texts]
    if cut := sum(len(tokens) > limit for tokens in encoded):
        progress(Note(f"keys were made from only the first {limit} tokens of {cut} text(s)", warning=True))
    # The first position is an attention sink with an outsize state, so it gets a token that is not the text's.
    prompts = [Prompt([min(decoder.stop_tokens, default=0), *tokens[:limit]]) for tokens in encoded]
    means = []
    with out_of_memory_advice("use a smaller --model, or a library built with --keys encoder"):
        for start in range(0, len(prompts), _POOLED_TEXTS):
            hidden, _ = decoder.prefill(batch := prompts[start : start + _POOLED_TEXTS])  # [B, T, D]
            means += [
                row[1 - len(prompt.tokens) :].float().mean(dim=0) for row, prompt in zip(hidden, batch, strict=True)
            ]
    return torch.stack(means).cpu().numpy()
