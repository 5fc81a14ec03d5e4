"""The options of `search`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from agentmem_compilers.jobs.flags import Flag, ModelName, as_name
from agentmem_compilers.jobs.options import CommonOptions, ViewOptions
from agentmem_compilers.models.settings import ModelSettings


@dataclass(frozen=True, kw_only=True)
class Search(ViewOptions, CommonOptions):
    store: Annotated[Path, Flag("A document or fact store.", is_argument=True)]
    query: Annotated[str | None, Flag("What to look for, or - to read it from stdin.", is_argument=True)] = None
    input: Annotated[Path | None, Flag("Question records; a `scope` field names a row's scope.")] = None
    top: Annotated[int, Flag("Passages for each query.", within=(1, 100_000), short="-k")] = 5
    word_weight: Annotated[float | None, Flag("Share of full-text search, 0 to 1.", within=(0, 1))] = None
    exact: Annotated[bool, Flag("Compare with every passage, even in a large store.")] = False
    allow_model_mismatch: Annotated[bool, Flag("Use a converted copy of the encoder.")] = False
    reranker: Annotated[ModelName | None, Flag("Cross-encoder for documents' best hits.", "MODEL")] = None

    @property
    def models(self) -> ModelSettings:
        return replace(super().models, allow_model_mismatch=self.allow_model_mismatch, reranker=as_name(self.reranker))
