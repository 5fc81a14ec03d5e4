"""A tiny random BERT that labels only the words of `NAMES` as people. Making it takes no torch."""

import json

import numpy as np
from safetensors.numpy import save_file

NAMES = ("Marguerite", "Okonkwo", "Odalys", "Brennwick", "Will")
_WORDS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "will", *NAMES)
_LABELS = ("O", "B-PER", "I-PER", "B-LOC")
_WIDTH, _POSITIONS = 8, 512


def save_recogniser(folder):
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    layer = "bert.encoder.layer.0"
    linears = [f"{layer}.attention.{part}" for part in ("self.query", "self.key", "self.value", "output.dense")]
    linears += [f"{layer}.intermediate.dense", f"{layer}.output.dense"]
    norms = [f"{place}.LayerNorm" for place in ("bert.embeddings", f"{layer}.attention.output", f"{layer}.output")]
    rows = dict.fromkeys(linears, _WIDTH) | {"classifier": len(_LABELS)}
    tables = {"word": len(_WORDS), "position": _POSITIONS, "token_type": 2}
    biases = {f"{name}.bias": np.zeros(count) for name, count in (rows | dict.fromkeys(norms, _WIDTH)).items()}
    rows |= {f"bert.embeddings.{name}_embeddings": count for name, count in tables.items()}
    tensors = {f"{name}.weight": rng.normal(0, 0.02, (count, _WIDTH)) for name, count in rows.items()}
    tensors |= biases | {f"{name}.weight": np.ones(_WIDTH) for name in norms}
    # The first value of a word's embedding says whether it is a name, and the head reads that value.
    tensors["bert.embeddings.word_embeddings.weight"][:, 0] = [1 if word in NAMES else -1 for word in _WORDS]
    tensors["classifier.weight"][:2, 0] = -5, 5
    save_file({name: tensor.astype(np.float32) for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = {
        "model_type": "bert",
        "architectures": ["BertForTokenClassification"],
        "id2label": dict(enumerate(_LABELS)),
        "vocab_size": len(_WORDS),
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": _POSITIONS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False}))
    (folder / "vocab.txt").write_text("\n".join(_WORDS) + "\n")
    return folder
