"""Groups of options that several functions and commands share."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from agentmem_compilers.jobs.flags import (
    Flag,
    ModelName,
    Options,
    PathLike,
    Texts,
    as_name,
    as_texts,
    valid_scope,
    valid_text,
)
from agentmem_compilers.jobs.keywords import warning_of
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Progress, report_skipped
from agentmem_stores.mirroring import Mirror

if TYPE_CHECKING:
    from agentmem_stores.collection.records import View
    from agentmem_stores.sources.records import RecordKind, Records

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class CommonOptions(Options):
    """Every function and command takes these, so that a Makefile can pass the same flags to all."""

    model: Annotated[ModelName | None, Flag("Hub id or folder. Default: the artifact's, or by device.")] = None
    encoder: Annotated[ModelName | None, Flag("Sentence encoder, likewise.")] = None
    recogniser: Annotated[ModelName | None, Flag("Finds names in what is shared. Default: dslim/bert-base-NER.")] = None
    base_url: Annotated[str | None, Flag("OpenAI-compatible server that has --model.", "URL")] = None
    device: Annotated[str, Flag("auto, cuda, cuda:N, mps or cpu.")] = "auto"
    dtype: Annotated[str, Flag("auto, fp32, bf16, fp16, or int8 weights.")] = "auto"
    trust_remote_code: Annotated[bool, Flag("Run code that ships with the model.")] = False
    seed: Annotated[int, Flag("Seed of training and sampling.", within=(0, 2**32 - 1))] = 0
    encoding: Annotated[str, Flag("Encoding of input files that have no BOM.")] = "utf-8"
    skip_bad: Annotated[bool, Flag("Leave out bad records, list them, and go on.")] = False
    cuda_graphs: Annotated[bool, Flag("Replay decoding steps as CUDA graphs, on a GPU.")] = True

    @property
    def models(self) -> ModelSettings:
        return ModelSettings(
            model=as_name(self.model),
            encoder=as_name(self.encoder),
            recogniser=as_name(self.recogniser),
            base_url=self.base_url,
            device=self.device,
            dtype=self.dtype,
            trust_remote_code=self.trust_remote_code,
            cuda_graphs=self.cuda_graphs,
        )

    def read(self, path: PathLike, kind: "RecordKind[T]", progress: Progress) -> "Records[T]":
        """A file of records. Whatever is left out is reported."""
        from agentmem_stores.sources.records import read_records

        records = read_records(Path(path), kind, encoding=self.encoding, skip_bad=self.skip_bad)
        report_skipped(records, progress)
        return records


@dataclass(frozen=True, kw_only=True)
class ProgressOptions(Options):
    """Only functions have this option. A command draws its own progress."""

    progress: Progress | None = None

    @property
    def keywords(self) -> set[str]:
        return {field.name for field in fields(self)}

    @property
    def reporter(self) -> Progress:
        return self.progress or warning_of(self.keywords)


@dataclass(frozen=True, kw_only=True)
class FolderOptions(Options):
    exclude: Annotated[
        Texts | None, Flag("Leave this out of folders, as a line of .gitignore does; repeatable.", "PATTERN")
    ] = None

    @property
    def exclusions(self) -> list[str]:
        return [valid_text(pattern, "--exclude") for pattern in as_texts(self.exclude)]


@dataclass(frozen=True, kw_only=True)
class MirrorOptions(Options):
    """What a build does with items that have left a file or folder which is given again."""

    drop_missing: Annotated[bool, Flag("Drop what has left a source, even if that is over half of it.")] = False
    keep_missing: Annotated[bool, Flag("Keep what has left a source.")] = False

    @property
    def mirror(self) -> Mirror:
        return Mirror(self.drop_missing, self.keep_missing)


@dataclass(frozen=True, kw_only=True)
class ViewOptions(Options):
    scope: Annotated[str | None, Flag("See this scope's records besides those with none.", "NAME")] = None
    all_scopes: Annotated[bool, Flag("See the records of every scope.")] = False
    where: Annotated[
        Texts | Mapping[str, Any] | None,
        Flag("Only records with this field, or NAME>=BOUND; repeatable.", "NAME=VALUE"),
    ] = None

    @property
    def view(self) -> "View":
        from agentmem_stores.collection.records import View

        scope = valid_scope(self.scope)
        if isinstance(self.where, Mapping):
            return View(scope, self.all_scopes, tuple((name, str(value)) for name, value in self.where.items()))
        return View(scope, self.all_scopes).filtered(valid_text(text, "--where") for text in as_texts(self.where))
