"""Checking each of our shortcuts against a model's own logits, once, and the decoder for a model that fails them."""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from agentmem_compilers.models.llm.decoder import Abilities, Decoder, Prompt
from agentmem_compilers.models.llm.graph import CapturedStep
from agentmem_compilers.models.llm.kv import BatchCache
from agentmem_compilers.models.llm.tree import TokenTree, run_trees
from agentmem_stores.cache import Cache
from agentmem_stores.hashing import content_hash
from agentmem_stores.identity import ModelIdentity

_TEXT = "The train to the coast leaves at six, and the last one comes back just before midnight."
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_FULL_TOLERANCE = 2e-3  # of relative error in fp32
_HALF_TOLERANCE = 0.15  # in 16 bits
_LONG = 14  # tokens in the two rows that are checked
_SHORT = 9
_SHARED = 4  # tokens of their common prefix
_STEPS = 3


def checked_decoder(model: Any, tokenizer: Any, identity: ModelIdentity, *, capture: bool = False) -> Decoder:
    """With `capture`, decoding steps are CUDA graphs if the model lies on one GPU and allows it."""
    capture = capture and model.device.type == "cuda" and len({weight.device for weight in model.parameters()}) == 1
    return decoder_with((model, tokenizer, identity), checked_abilities(model, tokenizer, identity, capture=capture))


def checked_abilities(model: Any, tokenizer: Any, identity: ModelIdentity, *, capture: bool = False) -> Abilities:
    """The result is cached for these weights, this precision and these versions of the libraries."""
    setup = (model.config.to_json_string(), transformers.__version__, str(torch.__version__), str(model.dtype))
    key = content_hash(identity.fingerprint, *setup, model.device.type, capture, sorted(asdict(Abilities())))
    cache = Cache("abilities")
    if stored := cache.get(key):
        return Abilities(**json.loads(stored))
    abilities = _AbilityCheck(model, tokenizer, identity).abilities(capture)
    with suppress(OSError):
        cache.put(key, json.dumps(asdict(abilities)).encode())
    return abilities


def decoder_with(parts: tuple[Any, Any, ModelIdentity], abilities: Abilities) -> Decoder:
    decoder = (Decoder if abilities.cache else ReplayDecoder)(*parts, abilities)
    decoder.captured = CapturedStep(decoder) if abilities.capture else None
    return decoder


@contextmanager
def _forbidding_syncs() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


class _AbilityCheck:
    """Runs two rows of different lengths that share a prefix.

    A shortcut passes if it gives the model's own logits for each row's last `_STEPS` tokens.
    """

    def __init__(self, model: Any, tokenizer: Any, identity: ModelIdentity) -> None:
        self._parts, self._plain = (model, tokenizer, identity), Decoder(model, tokenizer, identity)
        tokens = self._plain.chat.encode_text(_TEXT)
        self._rows = [tokens[:_LONG], tokens[:_SHORT]]
        self._tolerance = _FULL_TOLERANCE if self._plain.dtype == torch.float32 else _HALF_TOLERANCE

    @torch.no_grad()
    def abilities(self, capture: bool) -> Abilities:
        plain, config = self._plain, self._plain.model.config.get_text_config()
        single_rows = [torch.tensor([row], device=plain.device) for row in self._rows]
        expected = torch.stack([plain.model(input_ids=row).logits[0, -_STEPS:] for row in single_rows]).float().cpu()

        def agrees(logits: Callable[[], Tensor]) -> bool:
            try:
                errors = (logits().float().cpu() - expected).norm(dim=-1)  # [B, _STEPS]
            except torch.OutOfMemoryError:
                raise
            except Exception:  # a model's code fails in any way on inputs that it was not written for
                return False
            sizes = (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1)
            # The median tolerates a position at which rounding sent a token to another expert of a mixture.
            return bool(((errors / sizes).median(dim=1).values < self._tolerance).all())

        def passes(abilities: Abilities, skipping: bool = False) -> bool:
            return agrees(lambda: self._logits(decoder_with(self._parts, abilities), skipping))

        has_only_attention = set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
        for plain_head in (True, False) if has_only_attention else ():
            if passes(found := Abilities(plain_head=plain_head)):
                capture = capture and self._may_capture() and passes(replace(found, capture=True))
                branching = agrees(partial(self._branching_logits, decoder_with(self._parts, found)))
                return replace(found, layer_skipping=passes(found, skipping=True), branching=branching, capture=capture)
        slow = Abilities(cache=False, layer_skipping=False, branching=False, padding=agrees(self._padded_logits))
        for plain_head in (True, False):
            if passes(found := replace(slow, plain_head=plain_head)):
                return found
        return replace(slow, hidden_states=False)

    def _logits(self, decoder: Decoder, skipping: bool) -> Tensor:
        """Logits [B, _STEPS, V], token by token as in decoding, or from the middle layer on as in training."""
        if skipping:
            middle = len(decoder.layers) // 2
            with decoder.recording(middle) as entering:
                cache = decoder.prefill([Prompt(row) for row in self._rows])[1]
            pasts = [cache.past(number, len(row) - _STEPS, middle) for number, row in enumerate(self._rows)]
            hidden, mask = entering[-1][:, -_STEPS:], cache.mask[:, -_STEPS:]
            return decoder.logits(decoder.run_from(middle, hidden, mask, BatchCache(pasts, decoder.device)))
        cache = decoder.prefill([Prompt(row[:-_STEPS], _SHARED) for row in self._rows])[1]
        last = decoder.embeddings(decoder.pad([row[-_STEPS:] for row in self._rows], "right")[0])  # [B, _STEPS, D]
        return decoder.logits(torch.cat([decoder.step(column, cache, ()) for column in last.split(1, dim=1)], dim=1))

    def _branching_logits(self, decoder: Decoder) -> Tensor:
        """Logits [B, _STEPS, V] from one tree, in which a decoy's branch lies between the rows' start and their end."""
        long, short = self._rows
        tree = TokenTree()
        tree.add(long[:_SHARED] + long[::-1], 0)
        tree.add(long, _SHARED)
        hidden = run_trees(decoder, [tree])
        return decoder.logits(hidden[[tree.path[-_STEPS:], tree.path[: len(short)][-_STEPS:]], :])

    def _may_capture(self) -> bool:
        """A step that synchronises with the GPU, as one that routes to experts may, cannot be captured.

        A failed capture leaves CUDA in disorder, so such a step is found by a trial in which a sync is an error.
        """
        trial = CapturedStep(self._plain, lambda run, _: run)
        hidden, cache = self._plain.prefill([Prompt(row) for row in self._rows])
        try:
            with _forbidding_syncs():
                return trial(hidden[:, -1:], cache, ()) is not None
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return False

    def _padded_logits(self) -> Tensor:
        tokens, mask = self._plain.pad(self._rows, "left")
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
        logits: Tensor = self._plain.model(input_ids=tokens, attention_mask=mask.long(), position_ids=positions).logits
        return logits[:, -_STEPS:]


class ReplayDecoder(Decoder):
    """For a model whose cache we cannot share or truncate, such as one with recurrent layers.

    Its cache holds input embeddings, and each run reads all of them again. Edits last for one run only.
    """

    _new_columns: tuple[Tensor, Tensor] | None = None  # the positions and mask [B, T] of this run's tokens

    def run(self, embedded: Tensor, mask: Tensor, cache: BatchCache) -> Tensor:
        positions = cache.extend(mask)
        stored = cache.layers.update(embedded[:, None], embedded[:, None, :, :1], 0)[0][:, 0]  # [B, W, D]
        # Padding is moved to the end, where no real token sees it even if the model ignores masks.
        order = cache.mask.int().argsort(dim=1, descending=True, stable=True)[:, : int(positions.max()) + 1]
        self._new_columns = positions, mask
        try:
            hidden = self.run_uncached(_columns(stored, order))
        finally:
            self._new_columns = None
        return _columns(hidden, positions)

    def _edited(self, edit: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Apply an edit to the new columns only, as would happen with a real cache."""
        if self._new_columns is None:
            return edit(hidden)
        positions, mask = (tensor.to(hidden.device) for tensor in self._new_columns)
        edited = edit(_columns(hidden, positions)).to(hidden)
        return hidden.index_put((mask.nonzero()[:, 0], positions[mask]), edited[mask])


def _columns(states: Tensor, positions: Tensor) -> Tensor:
    """Gather states [B, W, D] at positions [B, T], giving [B, T, D]."""
    return states.gather(1, positions[..., None].expand(-1, -1, states.shape[2]))
