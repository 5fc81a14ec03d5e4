"""Writing an adapter in each format, and loading what was written."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.loading import open_decoder
from agentmem_compilers.models.locate import ModelFiles, locate
from agentmem_compilers.models.remote.peft_format import peft_files, updates_of
from agentmem_compilers.progress import Note, Progress
from agentmem_compilers.workflows.exporting.contents import Contents
from agentmem_compilers.workflows.exporting.destination import GGUF_ADAPTER, SYSTEM
from agentmem_compilers.workflows.exporting.settings import ExportSettings

_BESIDE_THE_WEIGHTS = ("*token*.json", "vocab.json", "merges.txt", "*.model", "*.jinja", "chat_template.json", "*.py")


def gguf_layout(model: ModelFiles, settings: ExportSettings) -> Any:
    from agentmem_compilers.workflows.exporting.gguf_adapter import GgufLayout

    return GgufLayout.of(AutoConfig.from_pretrained(model.folder, trust_remote_code=settings.models.trust_remote_code))


def write_files(
    folder: Path, contents: Contents, model: ModelFiles, settings: ExportSettings, progress: Progress
) -> None:
    _write_all(folder, {name: text.encode() for name, text in contents.texts.items()})
    if settings.format == "peft":
        _write_all(folder, contents.files)
    elif settings.format == "gguf":
        from agentmem_compilers.workflows.exporting.gguf_adapter import write_adapter

        write_adapter(folder / GGUF_ADAPTER, updates_of(contents.files), gguf_layout(model, settings))
    else:
        _write_merged(folder, contents, model, settings)
        if '"""' in (system := contents.texts[SYSTEM]):
            progress(Note(f"a Modelfile cannot quote this system text; send {SYSTEM} with each request", warning=True))
        (folder / "Modelfile").write_bytes(("FROM .\n" + f'SYSTEM """{system}"""\n' * ('"""' not in system)).encode())


@contextmanager
def loaded(folder: Path, contents: Contents, model: ModelFiles, settings: ExportSettings) -> Iterator[Decoder]:
    """Load the written files with stock transformers or PEFT. A GGUF file is first converted back to PEFT's form."""
    with open_decoder(locate(str(folder)) if settings.format == "merged" else model, settings.models) as decoder:
        if settings.format == "peft":
            PeftModel.from_pretrained(decoder.model, folder)
        elif settings.format == "gguf":
            from agentmem_compilers.workflows.exporting.gguf_adapter import read_adapter

            updates = read_adapter(folder / GGUF_ADAPTER, [*updates_of(contents.files)], gguf_layout(model, settings))
            _with_adapter(decoder.model, peft_files(updates, model.identity.name, is_transposed=False))
        yield decoder


def _write_merged(folder: Path, contents: Contents, model: ModelFiles, settings: ExportSettings) -> None:
    """Merge in the checkpoint's precision. The tokenizer's files are copied, since converters expect the originals."""
    options = {"dtype": "auto", "use_safetensors": True, "trust_remote_code": settings.models.trust_remote_code}
    base = AutoModelForCausalLM.from_pretrained(model.folder, **options)
    _with_adapter(base, contents.files).merge_and_unload().save_pretrained(folder)
    for path in (path for pattern in _BESIDE_THE_WEIGHTS for path in model.folder.glob(pattern)):
        shutil.copyfile(path, folder / path.name)
    # transformers 5 renames keys, such as rope_theta, that other engines still read under their old names.
    published, saved = (json.loads((place / "config.json").read_bytes()) for place in (model.folder, folder))
    if published.get("architectures") == saved.get("architectures"):
        shutil.copyfile(model.folder / "config.json", folder / "config.json")


def _with_adapter(model: Any, files: Mapping[str, bytes]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        _write_all(Path(folder), files)
        return PeftModel.from_pretrained(model, folder)


def _write_all(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).write_bytes(data)
