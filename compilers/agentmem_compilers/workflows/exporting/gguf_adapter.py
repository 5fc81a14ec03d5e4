"""An adapter in llama.cpp's GGUF format, written and read with llama.cpp's `gguf` package."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from agentmem_compilers.models.request import Updates
from agentmem_stores.errors import InputError

# Maps transformers' model type to llama.cpp's name, and whether its converter interleaves the rows of q and k.
_ARCHITECTURES = {
    "llama": ("llama", True),
    "mistral": ("llama", True),
    "granite": ("granite", True),
    "smollm3": ("smollm3", True),
    "qwen2": ("qwen2", False),
    "qwen3": ("qwen3", False),
    "gemma2": ("gemma2", False),
    "gemma3_text": ("gemma3", False),
    "phi3": ("phi3", False),
}


@dataclass(frozen=True)
class GgufLayout:
    """`heads` has the number of heads of each projection whose rows are interleaved."""

    architecture: str
    names: gguf.TensorNameMap
    heads: dict[str, int]

    @classmethod
    def of(cls, config: Any) -> "GgufLayout":
        if config.model_type not in _ARCHITECTURES:
            raise InputError(
                f"--format gguf knows {', '.join(_ARCHITECTURES)}, not {config.model_type}; export --format peft, and "
                "convert that with llama.cpp's convert_lora_to_gguf.py"
            )
        architecture, interleaves = _ARCHITECTURES[config.model_type]
        kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads} if interleaves else {}
        return cls(architecture, gguf.get_tensor_name_map(kind, config.num_hidden_layers), heads)

    def name(self, module: str) -> str:
        if (name := self.names.get_name(module)) is None:
            raise InputError(f"llama.cpp's {self.architecture} has no tensor for {module}; export --format peft")
        return f"{name}.weight"

    def reordered(self, module: str, matrix: Tensor, *, back: bool = False) -> Tensor:
        """Reorder rows [O, ...] for RoPE: llama.cpp pairs a head's neighbouring rows, transformers its two halves."""
        if not (heads := self.heads.get(module.rpartition(".")[2])):
            return matrix
        by_head = torch.unflatten(matrix, 0, (heads, -1, 2) if back else (heads, 2, -1))
        return by_head.transpose(1, 2).flatten(0, 2)

    def write(self, path: Path, updates: Updates) -> None:
        writer = gguf.GGUFWriter(path, self.architecture)
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        # With the rank as its alpha, the adapter has a scale of 1.
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, len(next(iter(updates.values()))[0]))
        for module, (down, up) in updates.items():
            for part, matrix in (("lora_a", down), ("lora_b", self.reordered(module, up))):
                writer.add_tensor(f"{self.name(module)}.{part}", matrix.float().contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def read(self, path: Path, modules: list[str]) -> Updates:
        reader = gguf.GGUFReader(path)
        tensors = {tensor.name: torch.tensor(tensor.data.copy()) for tensor in reader.tensors}
        alpha, updates = reader.fields[gguf.Keys.Adapter.LORA_ALPHA].contents(), {}
        for module in modules:
            down, up = (tensors[f"{self.name(module)}.{part}"] for part in ("lora_a", "lora_b"))
            updates[module] = down, alpha / len(down) * self.reordered(module, up, back=True)
        return updates
