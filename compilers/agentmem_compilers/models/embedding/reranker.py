"""A cross-encoder, which scores each search hit together with the query."""

from collections.abc import Sequence

import numpy as np

from agentmem_compilers.models.device import choose_device, out_of_memory_advice
from agentmem_compilers.models.kernels.cpu import use_onednn
from agentmem_compilers.models.locate import ModelFiles
from agentmem_compilers.models.quiet import without_bars
from agentmem_compilers.models.settings import ModelSettings
from agentmem_stores.errors import ModelError, first_line

_RANK_OFFSET = 10


class Reranker:
    def __init__(self, files: ModelFiles, settings: ModelSettings) -> None:
        from sentence_transformers import CrossEncoder
        from transformers import AutoConfig

        device, remote_code = choose_device(settings.device if settings.is_local else "cpu"), settings.trust_remote_code
        try:
            kinds = AutoConfig.from_pretrained(files.folder, trust_remote_code=remote_code).architectures or ()
            if not any(kind.endswith(("ForSequenceClassification", "ForCausalLM")) for kind in kinds):
                raise ValueError("it has no head that scores a pair")  # loading would add a random head
            with without_bars():
                self._model = CrossEncoder(str(files.folder), device=str(device), trust_remote_code=remote_code)
        except (OSError, ValueError, ImportError) as error:
            raise ModelError(f"cannot load {files.identity.name} as a reranker: {first_line(error)}") from error
        use_onednn(self._model)

    def fused(self, query: str, texts: Sequence[str]) -> list[float]:
        """Score texts from 0 to 1 by reciprocal rank fusion of their given order, best first, and the model's order."""
        with out_of_memory_advice("use a smaller --reranker"):
            scores = np.asarray(self._model.predict([(query, text) for text in texts], show_progress_bar=False))
        ranks = np.argsort(np.argsort(-scores.reshape(len(texts), -1)[:, -1], kind="stable")).tolist()
        return [sum(_RANK_OFFSET / (_RANK_OFFSET + rank) for rank in pair) / 2 for pair in enumerate(ranks)]
