"""The routes for the handshake and for uploading adapters. Both lie under /v1, where vLLM checks its API key."""

import asyncio
import copy
import json
import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from fastapi import FastAPI, HTTPException, Request
from safetensors import SafetensorError

from .errors import ModelError
from .hashing import content_hash
from .settings import served_fingerprint, settings_of

PROTOCOL = 1
_MAX_ADAPTER_BYTES = 2**30
_MAX_STORED_BYTES = 8 * 2**30


class Routes:
    name, required_tasks = "agentmem", ("generate",)

    def __init__(self) -> None:
        self._about: dict[str, Any] = {}
        self._loading, self._stored_bytes = asyncio.Lock(), 0
        # vLLM reads an adapter again after evicting it, so files stay until the server ends.
        self._folder = tempfile.TemporaryDirectory(prefix="agentmem-adapters-")

    def attach_router(self, app: FastAPI) -> None:
        app.add_api_route("/v1/agentmem", self.about, methods=["GET"])
        app.add_api_route("/v1/agentmem/adapters", self.load_adapter, methods=["POST"])

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        config = engine_client.vllm_config
        reader = settings.reader_id if (settings := settings_of(config)) else None
        if set(await engine_client.collective_rpc("agentmem_reader")) != {reader}:
            raise ModelError("agentmem: this model runner does not call the plugin, so skills would be ignored")
        self._model_config = config.model_config
        self._about = {
            "protocol": PROTOCOL,
            "names": [model.name for model in state.openai_serving_models.base_model_paths],
            "fingerprint": served_fingerprint(config),
            "context": config.model_config.max_model_len,
            "reader": reader,
            "takes_embeddings": config.model_config.enable_prompt_embeds,
            "takes_grammars": config.structured_outputs_config.backend == "guidance",
            "max_lora_rank": config.lora_config.max_lora_rank if config.lora_config else 0,
        }

    async def stop(self, state: Any) -> None:
        self._folder.cleanup()

    async def about(self) -> dict[str, Any]:
        return self._about

    async def load_adapter(self, request: Request) -> dict[str, str]:
        """The body is a PEFT weights file whose scale is 1. The reply has the model name that selects it."""
        from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest

        data, models = await _body(request), request.app.state.openai_serving_models
        name = f"agentmem-{await asyncio.to_thread(content_hash, data)}"
        async with self._loading:
            if name not in models.lora_requests:
                folder = await asyncio.to_thread(self._store, name, data)
                outcome = await models.load_lora_adapter(LoadLoRAAdapterRequest(lora_name=name, lora_path=str(folder)))
                if not isinstance(outcome, str):
                    raise HTTPException(400, f"agentmem: {outcome.error.message}")
        return {"model": name}

    @cached_property
    def _weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Each linear layer's (outputs, inputs), by its name in PEFT's files.

        The shapes come from the transformers model, because vLLM's own layers are fused.
        """
        from transformers import AutoModelForCausalLM

        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(self._model_config.hf_config))
        layers = ((name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
        return {f"base_model.model.{name}": tuple(module.weight.shape) for name, module in layers}

    def _store(self, name: str, data: bytes) -> Path:
        config = adapter_config(data, self._about["max_lora_rank"], self._weight_shapes)
        folder = Path(self._folder.name, name)
        if not folder.exists():
            if self._stored_bytes + len(data) > _MAX_STORED_BYTES:
                raise HTTPException(507, "agentmem: the server holds too many adapters; restart it")
            self._stored_bytes += len(data)
            folder.mkdir()
        (folder / "adapter_model.safetensors").write_bytes(data)
        (folder / "adapter_config.json").write_text(json.dumps(config))
        return folder


def adapter_config(data: bytes, max_rank: int, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """Check an adapter's weights and derive its config from them, so that a caller can set nothing else.

    vLLM would stop halfway through loading an adapter of the wrong shape.
    """
    try:
        tensors = safetensors.torch.load(data)
    except SafetensorError as error:
        raise HTTPException(400, "agentmem: the body is not a safetensors file") from error
    modules = {name.rpartition(".lora_")[0] for name in tensors}
    pairs = [[tensors.get(f"{module}.lora_{part}.weight") for part in "AB"] for module in modules]
    matrices = [matrix for pair in pairs for matrix in pair if matrix is not None and matrix.ndim == 2]
    ranks = {matrix.shape[index % 2] for index, matrix in enumerate(matrices)}
    if not len(tensors) == len(matrices) == 2 * len(modules) or len(ranks) != 1:
        raise HTTPException(400, "agentmem: an adapter must have a lora_A and a lora_B of one rank for each module")
    for module in modules:
        if shapes.get(module) != (len(tensors[f"{module}.lora_B.weight"]), tensors[f"{module}.lora_A.weight"].shape[1]):
            raise HTTPException(400, f"agentmem: the model has no layer of the name and shape of {module[:200]}")
    if not all(matrix.isfinite().all() for matrix in matrices):
        raise HTTPException(400, "agentmem: the adapter has values that are not finite")
    if (rank := ranks.pop()) > max_rank:
        raise HTTPException(
            400, f"agentmem: start the server with --enable-lora and a --max-lora-rank of {rank} or more"
        )
    return {"r": rank, "lora_alpha": rank, "target_modules": sorted({module.rpartition(".")[2] for module in modules})}


async def _body(request: Request) -> bytes:
    # A web page may post forms and plain text anywhere, but not this type.
    if request.headers.get("content-type") != "application/octet-stream":
        raise HTTPException(415, "agentmem: send the adapter as application/octet-stream")
    data = bytearray()
    async for chunk in request.stream():
        if len(data) + len(chunk) > _MAX_ADAPTER_BYTES:
            raise HTTPException(413, f"agentmem: an adapter may take {_MAX_ADAPTER_BYTES:,} bytes")
        data += chunk
    return bytes(data)
