"""Bringing a document store up to date."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import islice, tee
from pathlib import Path
from typing import Any

import numpy as np

from agentmem_compilers.documents import KIND
from agentmem_compilers.documents.plan import EncodingPlan, plan_encoding
from agentmem_compilers.documents.settings import DEFAULT_CHUNK_TOKENS, EncodeSettings
from agentmem_compilers.models.runtime import Need, Runtime
from agentmem_compilers.models.training.processes import spread
from agentmem_compilers.progress import Note, Progress, Step, silent
from agentmem_stores.collection.chats import holds_chats
from agentmem_stores.collection.database import DATABASE, Database
from agentmem_stores.collection.records import Space
from agentmem_stores.collection.shards import SHARD_ROWS
from agentmem_stores.collection.tombstones import inherit
from agentmem_stores.collection.writing import REBUILD, CollectionWriter, make_private, write_lock
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.sources.sections import Section
from agentmem_stores.sources.text import STDIN, read_bytes
from agentmem_stores.staleness import require_replaceable

# The tokens in one batch depend on the device. Vectors are saved every few batches, so a kill loses little work.
_BATCH_TOKENS = {"cuda": 32_768}
_SMALL_BATCH_TOKENS, _BATCHES_PER_SAVE = 2048, 48


@dataclass(frozen=True)
class EncodeResult:
    """What a build did. `added`, `updated`, `unchanged` and `removed` count documents.

    `chunks` is the store's total, and `encoded` is the number of chunks that the encoder read in this build.
    """

    added: int
    updated: int
    unchanged: int
    removed: int
    chunks: int
    encoded: int
    skipped: list[str]
    read: list[Path]


def encode_documents(
    settings: EncodeSettings, progress: Progress = silent, outputs: tuple[Path, ...] = (), *, stdin: bytes | None = None
) -> EncodeResult:
    """Add and update documents, all at once or not at all. If nothing changed, no model is loaded.

    `outputs` are files among the sources that are not documents, such as a configuration file. `stdin` stands in
    for the path `-`.
    """
    if stdin is None and STDIN in settings.paths:
        stdin = read_bytes(STDIN)
    with ExitStack() as stack:
        plan = _approved(stack.enter_context(plan_encoding(settings, progress, stdin, outputs)))
        if not plan.is_stale and not (plan.spool.moved_count() and os.access(settings.out, os.W_OK)):
            return planned_result(plan)
        runtime = stack.enter_context(Runtime(_with_encoder(plan).models, progress))
        if plan.spool.document_count():
            runtime.files("encoder")  # a missing encoder is reported before anything is written
        stack.enter_context(
            write_lock(settings.out, lambda: progress(Note(f"waiting for another writer of {settings.out}")))
        )
        if _generation(settings.out) != plan.generation:
            plan = _approved(stack.enter_context(plan_encoding(settings, silent, stdin, outputs)))
            runtime = stack.enter_context(Runtime(_with_encoder(plan).models, progress))
        return _write(plan, runtime)


def planned_result(plan: EncodingPlan) -> EncodeResult:
    counts = plan.added, plan.updated, plan.unchanged, len(plan.removed)
    return EncodeResult(*counts, plan.chunks, 0, plan.skipped, plan.read)


def _approved(plan: EncodingPlan) -> EncodingPlan:
    require_replaceable(plan.conflict, plan.settings.force)
    if plan.refusal:
        raise plan.refusal
    return plan


def _generation(path: Path) -> int | None:
    if not (path / DATABASE).exists():
        return None
    with closing(database := Database(path)):
        return database.generation


def _with_encoder(plan: EncodingPlan) -> EncodeSettings:
    """Return the settings, with the store's encoder filled in if the user named none."""
    settings = plan.settings
    if settings.models.encoder or plan.generation is None:
        return settings
    with closing(database := Database(settings.out)):
        return replace(settings, models=replace(settings.models, encoder=database.space.location))


def _write(plan: EncodingPlan, runtime: Runtime) -> EncodeResult:
    settings, spool, encoded = plan.settings, plan.spool, 0
    with ExitStack() as stack:
        if plan.generation is None:
            target = store = stack.enter_context(CollectionWriter.create(settings.out, KIND, *_recipe(plan, runtime)))
        else:
            target = store = stack.enter_context(CollectionWriter(settings.out, KIND))
        if plan.has_chats and not holds_chats(store.database):
            make_private(settings.out)
        if plan.rebuilds:
            _spool_stored(plan, store)
            target = stack.enter_context(_rebuild_target(store, *_recipe(plan, runtime, store)))
        location = None
        if spool.document_count():
            runtime.add_need(Need("encoder", target.space.encoder, target.space.location, settings.out))
            location = runtime.files("encoder").location
            _split(plan, target, runtime)
            encoded = _encode(plan, target, runtime)
        target.commit(spool.chunked(), plan.erased if target is store else (), spool.moved(), location)
        if target is not store:
            inherit(target.database, store.database, plan.erased)
            store.become(target)
        return replace(planned_result(plan), chunks=store.chunk_count(), encoded=encoded)


def _recipe(plan: EncodingPlan, runtime: Runtime, old: CollectionWriter | None = None) -> tuple[Space, dict[str, Any]]:
    """Return the vector space and the settings of a new store.

    The `old` store's prompts carry over only if the encoder stays the same.
    """
    settings, files, encoder = plan.settings, runtime.files("encoder"), runtime.encoder
    defaults = old.space if old and old.space.encoder.fingerprint == files.identity.fingerprint else encoder
    query_prompt = defaults.query_prompt if settings.query_prompt is None else settings.query_prompt
    document_prompt = defaults.document_prompt if settings.document_prompt is None else settings.document_prompt
    chunk_tokens = settings.chunk_tokens or (old.database.setting("chunk_tokens", int) if old else DEFAULT_CHUNK_TOKENS)
    space = Space(files.identity, files.location, encoder.width, query_prompt, document_prompt)
    return space, {"chunk_tokens": chunk_tokens}


def _spool_stored(plan: EncodingPlan, store: CollectionWriter) -> None:
    """Queue the stored documents that are not among the inputs, to be encoded again from their chunks."""
    erased = set(plan.erased)
    for record in store.records():
        if record.id not in erased and not plan.spool.seen(record.id):
            plan.spool.add(record, [Section.at(chunk.text, chunk.place) for chunk in store.chunks(record.id)])


def _rebuild_target(store: CollectionWriter, space: Space, recipe: dict[str, Any]) -> CollectionWriter:
    """Open a second store, which replaces the first once it is complete. Reuse one that a killed run left."""
    folder = store.path / REBUILD
    try:
        earlier = CollectionWriter(folder, KIND)
        if (
            earlier.space == space
            and not earlier.count()
            and all(earlier.database.setting(k, int) == v for k, v in recipe.items())
        ):
            return earlier
        earlier.close()
    except (InputError, ArtifactError):
        pass
    shutil.rmtree(folder, ignore_errors=True)
    return CollectionWriter.create(folder, KIND, space, recipe)


def _split(plan: EncodingPlan, store: CollectionWriter, runtime: Runtime) -> None:
    from agentmem_compilers.models.embedding.chunking import Chunker

    chunker = Chunker(runtime.encoder, store.space.document_prompt, store.database.setting("chunk_tokens", int))
    spool, total = plan.spool, plan.spool.document_count()
    runtime.progress(Step("splitting", 0, total))
    for batch in spool.documents():
        split = list(chunker.split([(title, sections) for _, title, sections in batch]))
        known = store.known_vectors([chunk.hash for chunks in split for chunk, _ in chunks])
        for (number, _, _), chunks in zip(batch, split, strict=True):
            for chunk, text in chunks:
                spool.add_chunk(number, chunk)
                if chunk.hash not in known:
                    spool.add_input(chunk, text)
        runtime.progress(Step("splitting", batch[-1][0], total))


def _encode(plan: EncodingPlan, store: CollectionWriter, runtime: Runtime) -> int:
    encoder, total, done = runtime.encoder, plan.spool.input_count(), 0
    batches, ahead = tee(_batches(plan, _BATCH_TOKENS.get(encoder.device.type, _SMALL_BATCH_TOKENS)))
    calls = (([text for _, text in batch], store.space.document_prompt, len(batch)) for batch in ahead)
    hashes, vectors = list[str](), []
    runtime.progress(Step("encoding", 0, total))
    for batch, encoded in zip(batches, spread(encoder.fitted_documents, calls), strict=True):
        vectors.append(encoded)
        hashes += [hash for hash, _ in batch]
        done += len(batch)
        if len(hashes) >= SHARD_ROWS or len(vectors) == _BATCHES_PER_SAVE or done == total:
            store.add_vectors(hashes, np.concatenate(vectors))
            hashes, vectors = [], []
        runtime.progress(Step("encoding", done, total))
    return total


def _batches(plan: EncodingPlan, batch_tokens: int) -> Iterator[list[tuple[str, str]]]:
    """Yield batches of (hash, text). Shorter texts go in larger batches."""
    inputs = plan.spool.inputs()
    for hash, tokens, text in inputs:
        size = plan.settings.batch_size or max(1, min(batch_tokens // (tokens + 2), SHARD_ROWS))
        yield [(hash, text), *((hash, text) for hash, _, text in islice(inputs, size - 1))]
