"""The models of one job: chosen once, checked against the artifacts in use, loaded on first need."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentmem_compilers.models.hub import ModelFiles, complete_encoder, locate
from agentmem_compilers.models.processes import reopens
from agentmem_compilers.models.settings import DEFAULT_RECOGNISER, EngineInfo, ModelSettings
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_stores.errors import ArtifactError, InputError, ModelError
from agentmem_stores.identity import ModelIdentity

if TYPE_CHECKING:
    from agentmem_compilers.models.embedding.acts import Acts
    from agentmem_compilers.models.embedding.calibration import Calibration
    from agentmem_compilers.models.embedding.encoder import Encoder, Reranker
    from agentmem_compilers.models.embedding.recogniser import NameRecogniser
    from agentmem_compilers.models.generator import Decoding, Reply, TextGenerator
    from agentmem_compilers.models.llm.decoder import Decoder
    from agentmem_compilers.models.request import Request
    from agentmem_stores.artifact import Artifact
    from agentmem_stores.collection.records import Space

ROLES = ("model", "encoder")


@dataclass(frozen=True)
class Need:
    """The `model` or the `encoder` that an artifact was made with, and where that was last found."""

    role: str
    identity: ModelIdentity
    location: str
    artifact: Path


class Runtime(ExitStack):
    """Use it in a `with` block, whose end frees the GPU for other jobs."""

    def __init__(self, settings: ModelSettings, progress: Progress = silent, *, training: bool = False) -> None:
        super().__init__()
        self.settings, self.progress, self._training = settings, progress, training
        self._needs: list[Need] = []
        self._has_warned = False
        self._generation_lock = threading.Lock()
        self._files: dict[str, ModelFiles] = {}
        self._acts: dict[str, Acts] = {}
        self.callback(self._acts.clear)  # they hold the encoder

    def __reduce__(self) -> tuple[Any, ...]:
        return _worker_runtime, (self.settings, self._training, {r: files.location for r, files in self._files.items()})

    def add_need(self, need: Need) -> None:
        """Make the artifact's model the default for its role, and refuse any other model in that role."""
        if need.role in self._files:
            self._check(need, self._files[need.role])
        elif need not in self._needs:
            self._needs.append(need)

    def add_needs_of(self, artifact: Artifact) -> None:
        """Add the needs of an artifact that names both its model and its encoder."""
        for role in ROLES:
            self.add_need(Need(role, artifact.identity(role), artifact.location(role), artifact.path))

    def adopt(self, decoder: Decoder, files: ModelFiles) -> None:
        """Use a model that the caller has loaded. Call it before any need is added."""
        self._files["model"], self.decoder = files, decoder

    def has_need(self, role: str) -> bool:
        """Whether the `model` or the `encoder` is already settled, by an artifact or by having been found."""
        return role in self._files or any(need.role == role for need in self._needs)

    def files(self, role: str) -> ModelFiles:
        """Find the `model` or the `encoder`, downloading but not loading it."""
        if role not in self._files:
            needs = [need for need in self._needs if need.role == role]
            name = getattr(self.settings, role) or next((need.location for need in needs), None)
            if name is None:
                from agentmem_compilers.models.device import default_models

                name = default_models(self.settings.device)[ROLES.index(role)]
                self.progress(Note(f"no --{role} given; using {name}"))
            files = locate(name, self.progress)
            for need in needs:
                self._check(need, files)
            self._files[role] = files
        return self._files[role]

    @cached_property
    def decoder(self) -> Decoder:
        if self.settings.base_url:
            raise InputError("this needs the model's hidden states, which no server gives; drop --base-url")
        if self.settings.text_only:
            raise InputError("this needs a language model, and none is loaded to give only text")
        files = self.files("model")
        from agentmem_compilers.models.loading import load_hollow, open_decoder

        if engine := self.settings.engine:
            self._check_engine(engine, files)
            decoder = load_hollow(files, self.settings)
            decoder.context = min(decoder.context, engine.context)
            return decoder
        self._warn_of_unused_card()
        decoder = self.enter_context(open_decoder(files, self.settings, self.progress, training=self._training))
        return reopens(decoder, getattr, self, "decoder")

    @cached_property
    def encoder(self) -> Encoder:
        complete_encoder(files := self.files("encoder"))
        from agentmem_compilers.models.device import choose_device, gpu_turn
        from agentmem_compilers.models.embedding.encoder import Encoder

        if self.settings.is_local:
            self._warn_of_unused_card()
        with ExitStack() as loading:
            if self.settings.is_local and (device := choose_device(self.settings.device)).type == "cuda":
                (loading if self.settings.shares_gpu else self).enter_context(gpu_turn((device.index,), self.progress))
            return reopens(Encoder(files, self.settings, self.progress), getattr, self, "encoder")

    def new_space(self) -> Space:
        """The vector space of a store that is made now."""
        from agentmem_stores.collection.records import Space

        files, encoder = self.files("encoder"), self.encoder
        return Space(files.identity, files.location, encoder.width, *encoder.advised_prompts)

    def calibration(self, space: Space) -> Calibration:
        """That of a store's encoder under the store's prompts. The encoder loads only if it is not cached."""
        from agentmem_compilers.models.embedding.calibration import calibrated

        return calibrated(
            (space.encoder.fingerprint, space.query_prompt, space.document_prompt),
            lambda texts: self.encoder.queries(texts, space.query_prompt),
            lambda texts: self.encoder.documents(texts, space.document_prompt),
        )

    def acts(self, space: Space) -> Acts:
        """The speech acts that a store's encoder tells apart."""
        from agentmem_compilers.models.embedding.acts import Acts

        if (prompt := space.document_prompt) not in self._acts:
            self._acts[prompt] = Acts.fitted(self.encoder, prompt, space.encoder.fingerprint)
        return self._acts[prompt]

    @cached_property
    def reranker(self) -> Reranker | None:
        if not self.settings.reranker:
            return None
        from agentmem_compilers.models.embedding.encoder import Reranker

        return Reranker(locate(self.settings.reranker, self.progress), self.settings)

    @cached_property
    def recogniser(self) -> NameRecogniser:
        name = self.settings.recogniser or os.environ.get("AGENTMEM_RECOGNISER") or DEFAULT_RECOGNISER
        try:
            files = locate(name, self.progress)
        except ModelError as error:
            raise ModelError(
                f"{name}, the model that finds people's names, is neither a folder nor to be had from the hub; "
                "copy it to this machine, and give its folder as --recogniser"
            ) from error
        from agentmem_compilers.models.embedding.recogniser import NameRecogniser

        return NameRecogniser(files, self.settings, self.progress)

    @cached_property
    def writer(self) -> TextGenerator:
        if self.settings.base_url and self.settings.model:
            from agentmem_compilers.models.remote.endpoint import Endpoint

            endpoint = Endpoint(self.settings.base_url, self.settings.model, self.progress)
            self.progress(Note(f"model: {endpoint.model} at {endpoint.host}"))
            return endpoint
        decoder = self.decoder
        if self.settings.engine:
            from agentmem_compilers.models.remote.vllm import VllmGenerator

            return self.enter_context(closing(VllmGenerator(decoder, self.settings.engine, self.progress)))
        from agentmem_compilers.models.decoding.local import LocalGenerator

        return LocalGenerator(decoder)

    def write(self, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
        """Call `writer.write`, which loads the model only now, since a job may need none. Any thread may call this."""
        with self._generation_lock:
            return self.writer.write(requests, decoding)

    def load_writer(self) -> None:
        """Load the generator. Call this before the encoder loads, so that every job locks GPUs in the same order."""
        if not self.settings.text_only:
            _ = self.writer

    def _warn_of_unused_card(self) -> None:
        from agentmem_compilers.models.device import unusable_card

        if self.settings.device == "auto" and not self._has_warned and (problem := unusable_card()):
            self._has_warned = True
            self.progress(Note(f"running without the GPU: {problem}. --device cpu silences this", warning=True))

    def _check_engine(self, engine: EngineInfo, files: ModelFiles) -> None:
        if engine.fingerprint != files.identity.fingerprint:
            problem = f"the server's {engine.names[0]} does not have the weights of {files.identity}"
            if not self.settings.allow_model_mismatch:
                raise ArtifactError(f"{problem}; for a converted or quantised copy, add --allow-model-mismatch")
            self.progress(Note(problem, warning=True))

    def _check(self, need: Need, files: ModelFiles) -> None:
        if not self.settings.allow_model_mismatch:
            need.identity.require(files.identity, need.artifact, need.role)
        elif need.identity.fingerprint != files.identity.fingerprint:
            self.progress(Note(f"{need.artifact} was made for {need.identity}, not {files.identity}", warning=True))


def _worker_runtime(settings: ModelSettings, training: bool, locations: dict[str, str]) -> Runtime:
    """A worker's copy of the leader's runtime. It stays open, so that each model loads once."""
    runtime = _cached_runtime(settings, training)
    runtime._files |= {role: locate(location) for role, location in locations.items() if role not in runtime._files}
    return runtime


@cache
def _cached_runtime(settings: ModelSettings, training: bool) -> Runtime:
    return Runtime(settings, training=training)
