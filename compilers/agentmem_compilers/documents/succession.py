"""What becomes of a stored document when its file now gives it under another id, or no longer has its turns."""

from dataclasses import replace

from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import Record
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.documents import SourceDocument
from agentmem_stores.sources.sections import Section


def former_ids(store: Collection, record: Record, document: SourceDocument) -> list[str]:
    """Return the ids under which a document was stored before its owner was known, since an id may depend on that."""
    if not document.scope or document.id:
        return []
    ids = [content_hash(document.hash, scope)[:16] for scope in ("", record.scope)]
    if document.line is None:  # the turns of all owners were one conversation, which began with one of them
        text = _bare(*(section.text for section in document.sections()))
        ids += [id for id in store.whole_file_ids(record.origin, "") if _bare(store.chunks(id)[0].text) in text]
    return [id for id in ids if id != record.id and (stored := store.record(id)) and stored.origin == record.origin]


def rotated_out(store: Collection, stored: Record, sections: list[Section]) -> tuple[Record, list[Section]] | None:
    """If a file of turns has lost its beginning, return the passages that it lacks, as a record of their own."""
    text, chunks = _bare(*(section.text for section in sections)), store.chunks(stored.id)
    if _bare(chunks[0].text) in text:
        return None
    lost = [Section.at(chunk.text, chunk.place) for chunk in chunks if _bare(chunk.text) not in text]
    return replace(stored, id=f"{stored.id}@{stored.hash[:8]}"), lost


def _bare(*texts: str) -> str:
    """Join texts without their white space, which chunking changes."""
    return "".join(word for text in texts for word in text.split())
