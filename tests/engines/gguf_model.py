"""A SmolLM2 checkpoint as a GGUF model, since conda-forge's llama.cpp comes without its converters."""

import json

import gguf
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer


def convert(folder, path):
    """Convert in fp32, so that llama.cpp's tokens can be compared with ours. No code is shared with our own export."""
    config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    writer = gguf.GGUFWriter(path, "llama")
    for name, value in {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "rope_dimension_count": config.head_dim,
        "layer_norm_rms_eps": config.rms_norm_eps,
        **_vocabulary(tokenizer),
    }.items():
        getattr(writer, f"add_{name}")(value)
    names, half = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers), config.head_dim // 2
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # row i and row i + half of a head become neighbours
            heads = range(0, len(weight), config.head_dim)
            weight = weight[[head + row + offset for head in heads for row in range(half) for offset in (0, half)]]
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _vocabulary(tokenizer):
    special, numbers = tokenizer.added_tokens_decoder, range(len(tokenizer))
    return {
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": tokenizer.convert_ids_to_tokens(list(numbers)),
        "token_types": [gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in numbers],
        "token_merges": [
            " ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        ],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": False,
        "chat_template": tokenizer.chat_template,
    }
