"""A frozen Hugging Face language model, reached only through its public forward call and hooks."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from cachetools import LRUCache
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from agentmem_compilers.models.device import token_bytes
from agentmem_compilers.models.generator import without_thinking
from agentmem_compilers.models.kernels.int8 import is_int8
from agentmem_compilers.models.llm.chat import ChatFormat, shared_length
from agentmem_compilers.models.llm.kv import BatchCache, Past, SlidingWindow, length_of, truncated
from agentmem_compilers.models.request import Hook, LayerEdits, Request
from agentmem_stores.errors import InputError, ModelError
from agentmem_stores.hashing import content_hash
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.sources.tools.definitions import Toolset

_PREFIX_TOKENS_KEPT = 16_384
_COMPARED_VALUES = 8  # of an embedding, which are enough to tell tokens apart
_ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class Prompt:
    """The first `shared` tokens are computed once for all prompts that start with them, unless `past` has them.

    `soft_tokens` [T, D] replace the embeddings of the placeholders that start at `soft_start`. In a latent team,
    `earlier` are the prompts of the roles before the one that replies. The first `public` tokens are an agent's own.
    """

    tokens: list[int]
    shared: int = 0
    hooks: tuple[Hook, ...] = ()
    soft_tokens: Tensor | None = None
    soft_start: int = 0
    toolset: Toolset | None = None
    past: Past | None = None
    earlier: tuple["Prompt", ...] = ()
    public: int = 0

    @property
    def length(self) -> int:
        return len(self.tokens) + sum(len(prompt.tokens) for prompt in self.earlier)

    @property
    def shareable(self) -> list[int]:
        """The first tokens, whose keys and values no memory changes, so that other prompts may reuse them."""
        if self.earlier:
            return []
        return self.tokens[: -1 if self.soft_tokens is None else self.soft_start]


@dataclass(frozen=True)
class Abilities:
    """Which of our shortcuts reproduce the model's own logits."""

    cache: bool = True  # our key-value cache; without it, the model's `generate` decodes
    layer_skipping: bool = True  # training from a middle layer on
    plain_head: bool = True  # logits from the output matrix, a scale and a cap
    padding: bool = True  # left-padded batches
    hidden_states: bool = True
    branching: bool = True  # a tree of tokens in one row, by a mask and positions
    capture: bool = False  # decoding steps as CUDA graphs


class StepGraphs(Protocol):
    """Decoding steps as CUDA graphs; see graph.py."""

    def __call__(self, embedded: Tensor, cache: BatchCache, edits: Sequence[LayerEdits]) -> Tensor | None: ...

    def forget(self, keep_bytes: float = 0) -> None: ...


class Decoder:
    """Runs a frozen model. `checked_decoder` makes one with the `abilities` that the model was found to have."""

    def __init__(self, model: Any, tokenizer: Any, identity: ModelIdentity, abilities: Abilities | None = None) -> None:
        self.model, self.identity = model.eval().requires_grad_(False), identity
        self.chat, self.abilities = ChatFormat(tokenizer), abilities or Abilities()
        self.config = config = model.config.get_text_config()
        self.body = model.get_decoder()
        self.width: int = config.hidden_size
        self.context: int = context_length(config, tokenizer)
        self.embeddings: nn.Embedding = model.get_input_embeddings()
        self.device, self.dtype = self.embeddings.weight.device, self.embeddings.weight.dtype
        self.is_int8 = is_int8(model)
        self.cached_context = _rescaled_after(config) or self.context
        self.window = SlidingWindow.of(config, self.dtype)
        self.captured: StepGraphs | None = None
        self.is_hollow = False  # true if only the embeddings were loaded, because a server runs the layers
        declared = model.generation_config.eos_token_id
        self.stop_tokens = {tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])} - {None}
        self._softcap = getattr(config, "final_logit_softcapping", None)
        # Gemma caps its logits, Cohere multiplies them and Granite divides them, all outside the output head.
        self._logit_scale = getattr(config, "logit_scale", 1.0) / getattr(config, "logits_scaling", 1.0)
        # transformers 5.27 renamed this argument.
        self._cache_name = "cache" if "cache" in inspect.signature(self.body.forward).parameters else "past_key_values"
        self._prefixes = LRUCache[tuple[str | int, ...], Past](math.inf, length_of)
        self.variant = ""  # names the active adapter, so that caches keep it apart from the base model
        self.adapters_loaded = 0  # an adapter that is loaded again keeps its name, but a graph would miss its weights

    @cached_property
    def layers(self) -> nn.ModuleList:
        return _find_layers(self.body, getattr(self.config, "num_hidden_layers", 0), self.identity.name)

    @cached_property
    def token_bytes(self) -> int:
        return token_bytes(self.config, self.dtype)

    @property
    def cache_key(self) -> str:
        precision = f"{self.dtype} int8" if self.is_int8 else str(self.dtype)
        return content_hash(self.identity.fingerprint + self.variant, self.chat.cache_key, precision, self.device.type)

    @cached_property
    def end_of_turn(self) -> list[int]:
        """The stop token that the template ends a reply with, for training; empty if the model has none."""
        return [*(token for token in self.chat.closing() if token in self.stop_tokens), *sorted(self.stop_tokens)][:1]

    def can_cache(self, prompt: Prompt, new_tokens: int) -> bool:
        """Whether our key-value cache is valid for this prompt and a reply of up to `new_tokens` tokens."""
        return self.abilities.cache and min(len(prompt.tokens) + new_tokens, self.context) <= self.cached_context

    def prompt(self, request: Request) -> Prompt:
        """Tokenize a request, and refuse it if it leaves no room for a reply."""
        soft = torch.cat(request.soft_tokens) if request.soft_tokens else None
        system, turns, tools = request.system, request.turns, request.listed_tools
        if soft is None:
            tokens = before = self.chat.encode(system, turns, tools)
        else:
            before, after = self.chat.encode_around_soft_tokens(
                system, turns, request.soft_frame, tools, as_context=request.soft_as_context
            )
            tokens = before + [0] * len(soft) + after
        if len(tokens) >= self.context:
            raise InputError(
                f"the prompt has {len(tokens):,} tokens but the context of {self.identity.name} holds "
                f"{self.context:,}, reply included; shorten it"
            )
        shared = min(shared_length(before, self.chat.prefix(system, tools)), len(tokens) - 1)
        public = min(shared, shared_length(tokens, self.chat.prefix(request.public))) if request.public else 0
        return Prompt(tokens, shared, request.hooks, soft, len(before), request.toolset, public=public)

    def prefill(
        self,
        prompts: Sequence[Prompt],
        edits: Sequence[LayerEdits] = (),
        new_cache: Callable[[Sequence[Past]], BatchCache] | None = None,
    ) -> tuple[Tensor, BatchCache]:
        """Run whole prompts, right-aligned. Returns final hidden states [B, T, D] that cover all unshared tokens.

        `edits` apply to this pass alone: a shared prefix must not see them.
        """
        width = max(len(prompt.tokens) - prompt.shared for prompt in prompts)
        if (longest := max(len(prompt.tokens) for prompt in prompts)) > self.cached_context:
            width = longest
        # A row with fewer unshared tokens runs the end of its prefix again, because padding would leave a hole.
        cached = [max(0, len(prompt.tokens) - width) for prompt in prompts]
        pasts = [
            truncated(prompt.past or self._prefix(prompt), count) if count else []
            for prompt, count in zip(prompts, cached, strict=True)
        ]
        cache = new_cache(pasts) if new_cache else BatchCache(pasts, self.device)
        with self.editing(*edits):
            return self.run(*self.embed(prompts, width), cache), cache

    def embed(self, prompts: Sequence[Prompt], last: int = 0) -> tuple[Tensor, Tensor]:
        """Right-aligned input embeddings [B, T, D] and their mask, for the `last` tokens, or for all if that is 0."""
        tokens, mask = self.pad([prompt.tokens[-last:] for prompt in prompts], "left")
        embedded = self.embeddings(tokens)  # [B, T, D]
        for row, prompt in enumerate(prompts):
            if prompt.soft_tokens is not None:
                start = tokens.shape[1] - len(prompt.tokens) + prompt.soft_start
                inside = prompt.soft_tokens[max(0, -start) : max(0, tokens.shape[1] - start)]
                embedded[row, max(0, start) : max(0, start) + len(inside)] = inside
        return embedded, mask

    def run(self, embedded: Tensor, mask: Tensor, cache: BatchCache) -> Tensor:
        """Append input embeddings [B, T, D] to the cache; return the final hidden states [B, T, D]."""
        positions = cache.extend(mask)
        return self.forward(embedded, cache.attention(mask.shape[1]), positions, cache.layers)

    def step(self, embedded: Tensor, cache: BatchCache, edits: Sequence[LayerEdits]) -> Tensor:
        """Like `run`, for one more token [B, 1, D] in each row, and as a CUDA graph where there is one."""
        if self.captured and (hidden := self.captured(embedded, cache, edits)) is not None:
            return hidden
        with self.editing(*edits):
            return self.run(embedded, cache.mask.new_ones(len(embedded), 1), cache)

    def forward(self, embedded: Tensor, masks: Tensor | dict[str, Tensor], positions: Tensor, layers: Any) -> Tensor:
        """Run the model without its output head. `layers` is a transformers cache."""
        cache = {self._cache_name: layers}
        return self._run_body(embedded, **cache, attention_mask=masks, position_ids=positions, use_cache=True)

    def run_uncached(
        self, embedded: Tensor, masks: Tensor | dict[str, Tensor] | None = None, positions: Tensor | None = None
    ) -> Tensor:
        """Like `forward`, with no cache, so that any layer can be run again. By default, attention is causal."""
        layout = {} if masks is None else {"attention_mask": masks, "position_ids": positions}
        return self._run_body(embedded, **layout, use_cache=False)

    def _run_body(self, embedded: Tensor, **arguments: Any) -> Tensor:
        if self.is_hollow:
            raise InputError("this needs the model's hidden states, which no server gives; drop --base-url")
        if not self.abilities.hidden_states:
            raise ModelError(f"{self.identity.name} gives no hidden states to train on; it takes text memories only")
        hidden: Tensor = self.body(**self.model_inputs(embedded), **arguments).last_hidden_state
        return hidden.to(self.device)

    def model_inputs(self, embedded: Tensor) -> dict[str, Any]:
        """The arguments through which the model takes input embeddings [B, T, D]."""
        if not getattr(self.config, "hidden_size_per_layer_input", 0):
            return {"inputs_embeds": embedded}
        per_layer = self.body.embed_tokens_per_layer(self._token_lookup(embedded))  # [B, T, layers * E]
        return {"inputs_embeds": embedded, "per_layer_inputs": per_layer.unflatten(-1, (len(self.layers), -1))}

    @cached_property
    def _token_lookup(self) -> "_TokenLookup":
        return _TokenLookup(self.embeddings, getattr(self.config, "pad_token_id", None) or 0)

    def run_from(self, layer: int, hidden: Tensor, mask: Tensor, cache: BatchCache) -> Tensor:
        """Like `run`, given the hidden states [B, T, D] that enter `layer`. The layers under it do not run."""
        with self._skipping(range(layer)), self.editing({layer: lambda _: hidden}, first=True):
            return self.run(hidden.to(self.device), mask, cache)

    @contextmanager
    def recording(self, layer: int) -> Iterator[list[Tensor]]:
        """Yield a list that holds the hidden states [B, T, D] that entered `layer` in the latest pass."""
        entering: list[Tensor] = []

        def remember(hidden: Tensor) -> Tensor:
            entering[:] = [hidden]
            return hidden

        with self.editing({layer: remember}):
            yield entering

    @contextmanager
    def _skipping(self, numbers: range) -> Iterator[None]:
        originals = {number: self.layers[number] for number in numbers if self.abilities.layer_skipping}
        try:
            for number, original in originals.items():
                self.layers[number] = _Skipped(original)
            yield
        finally:
            for number, original in originals.items():
                self.layers[number] = original

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., D] to fp32 [..., V]. Call it only on the positions that matter: the head is the largest matrix."""
        if not self.abilities.plain_head:
            return self._logits_by_model(hidden)
        logits: Tensor = self.model.get_output_embeddings()(hidden).float().to(self.device)
        if self._logit_scale != 1:
            logits = logits * self._logit_scale
        return torch.tanh(logits / self._softcap) * self._softcap if self._softcap else logits

    def _logits_by_model(self, hidden: Tensor) -> Tensor:
        """Get logits from the model's whole forward call, with its body replaced by one that returns `hidden`."""
        rows, forward = hidden.reshape(1, -1, hidden.shape[-1]), self.body.forward
        self.body.forward = lambda *_, **__: _BodyOutput(last_hidden_state=rows)
        try:
            logits: Tensor = self.model(input_ids=rows.new_zeros(rows.shape[:2], dtype=torch.long)).logits
        finally:
            self.body.forward = forward
        return logits.view(*hidden.shape[:-1], -1).float().to(self.device)

    @contextmanager
    def editing(self, *edits: LayerEdits, first: bool = False) -> Iterator[None]:
        """Change the hidden states that enter some layers, until the block ends."""
        with ExitStack() as hooks:
            for layer, edit in (item for by_layer in edits for item in by_layer.items()):
                hook = partial(_edit_input, partial(self._edited, edit))
                hooks.enter_context(self.layers[layer].register_forward_pre_hook(hook, prepend=first, with_kwargs=True))
            yield

    def _edited(self, edit: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        return edit(hidden)

    def text(self, reply: Sequence[int]) -> str:
        """A reply's tokens as the text that a user sees."""
        return without_thinking(self.chat.decode([token for token in reply if token not in self.stop_tokens]))

    def pad(self, rows: Sequence[Sequence[int]], side: str) -> tuple[Tensor, Tensor]:
        """Pad rows on this side. Returns the tokens and their mask, both [B, T]."""
        tokens = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, -1, side).to(self.device)
        return tokens.clamp(min=0), tokens >= 0

    def layer_device(self, layer: int) -> torch.device:
        device = next(self.layers[layer].parameters()).device
        return self.device if device.type == "meta" else device  # offloaded layers run on the main device

    def forget_prefixes(self, keep_tokens: int = 0) -> None:
        """Free the least recently used prefixes, until at most `keep_tokens` tokens remain."""
        while self._prefixes.currsize > keep_tokens:
            self._prefixes.popitem()

    @torch.no_grad()
    def past_of(self, prompt: Prompt, tokens: int) -> Past:
        """The keys and values of a prompt's first `tokens` tokens. That must be more than `prompt.shared`."""
        return self.prefill([replace(prompt, tokens=prompt.tokens[:tokens])])[1].view(0)

    def _prefix(self, prompt: Prompt) -> Past:
        """Each prefix is computed whole, so that its rounding does not depend on what ran earlier."""
        tokens = prompt.tokens[: prompt.shared]
        key: tuple[str | int, ...] = (self.variant, *tokens)
        if key not in self._prefixes:
            self.forget_prefixes(_PREFIX_TOKENS_KEPT)  # the newest is kept besides, however long it is
            with torch.no_grad():
                self._prefixes[key] = self.prefill([Prompt(tokens)])[1].past(0, len(tokens))
        return self._prefixes[key]


def context_length(config: Any, tokenizer: Any) -> int:
    return int(getattr(config.get_text_config(), "max_position_embeddings", None) or tokenizer.model_max_length)


def _rescaled_after(config: Any) -> int | None:
    """The length past which LongRoPE rotates every position by other angles, so that cached keys become invalid."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


class _BodyOutput(BaseModelOutputWithPast):
    def __getattr__(self, name: str) -> None:
        """Any other field is None, because heads pass on fields of their body's output, such as router logits."""
        if name.startswith("_"):
            raise AttributeError(name)


class _Skipped(nn.Module):
    """Stands in for a layer whose output is already known. It keeps the layer's attributes, which models read."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.__dict__["_original"] = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_original"], name)

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden


def _edit_input(
    edit: Callable[[Tensor], Tensor], layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    hidden = args[0] if args else kwargs["hidden_states"]
    if hidden.ndim != 3:
        raise ModelError(f"{type(layer).__name__} takes several streams of hidden states, which no skill can edit")
    return ((edit(hidden), *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": edit(hidden)})


def _find_layers(body: nn.Module, count: int, name: str) -> nn.ModuleList:
    for module in body.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise ModelError(f"{name} has no list of {count} layers to attach to; use a decoder-only transformer")


class _TokenLookup:
    """From input embeddings back to their tokens, for models such as Gemma 4 whose layers look tokens up again.

    It matches the exact bits of an embedding's first values. The model's own lookup scans its table for each token.
    """

    @torch.no_grad()
    def __init__(self, embeddings: nn.Embedding, unknown: int) -> None:
        tokens = torch.arange(len(embeddings.weight), device=embeddings.weight.device)
        self._hashes, self._tokens = torch.cat([_hash(embeddings(part)) for part in tokens.split(_ROWS_AT_ONCE)]).sort()
        self._unknown = unknown

    def __call__(self, embedded: Tensor) -> Tensor:
        """Turn embeddings [B, T, D] into tokens [B, T]. A soft token becomes the unknown token."""
        hashes = _hash(embedded.detach().to(self._hashes.device))
        indices = torch.searchsorted(self._hashes, hashes).clamp(max=len(self._hashes) - 1)
        return torch.where(self._hashes[indices] == hashes, self._tokens[indices], self._unknown)


def _hash(embedded: Tensor) -> Tensor:
    """Hash embeddings [..., D] to integers [...], with a polynomial that wraps around on overflow."""
    hashes = embedded.new_zeros(embedded.shape[:-1], dtype=torch.long)
    for bits in embedded[..., :_COMPARED_VALUES].float().contiguous().view(torch.int32).unbind(-1):
        hashes = hashes * 1_000_003 + (bits >> 13)  # the lower bits of a 16-bit float are zero
    return hashes
