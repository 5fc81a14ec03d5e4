"""A vLLM plugin for tests only: plain torch in place of the C++ operators that its CUDA wheel lacks on a CPU."""

from functools import cache
from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention


def write_to_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    """Write keys and values [T, H, E] into caches [blocks, H, block size, E]. A negative slot is padding."""
    for token, slot in enumerate(slots[: len(keys)].tolist()):
        if slot >= 0:
            block, offset = divmod(slot, key_cache.shape[2])
            key_cache[block, :, offset], value_cache[block, :, offset] = keys[token], values[token]


def paged_attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    spans = pairwise(query_start_loc.tolist())
    for (start, end), length, blocks in zip(spans, seq_lens.tolist(), block_table.long(), strict=False):
        if end > start and length:
            used = blocks[: (length - 1) // key_cache.shape[2] + 1]
            keys, values = (torch.cat([*cache[used]], dim=1)[None, :, :length] for cache in (key_cache, value_cache))
            causal = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
            queries = query[None, start:end].transpose(1, 2)  # [1, H, T, E]
            attended = scaled_dot_product_attention(queries, keys, values, causal, scale=scale, enable_gqa=True)
            output[start:end] = attended[0].transpose(0, 1)


@cache
def register():
    from vllm import _cpu_ops
    from vllm.v1.worker.cpu.structured_outputs import CPUStructuredOutputsWorker
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

    # Triton's interpreter cannot run the kernel that applies a grammar, and vLLM has the same in torch.
    StructuredOutputsWorker.apply_grammar_bitmask = CPUStructuredOutputsWorker.apply_grammar_bitmask
    torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
    torch.library.impl("_C::init_cpu_memory_env", "default", lambda nodes: None)
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = write_to_cache, paged_attention
