"""`agentmem.encode_docs`"""

from agentmem_compilers.documents.job import EncodeDocs, EncodeResult
from agentmem_compilers.jobs.keywords import taking


@taking(EncodeDocs)
def encode_docs(build: EncodeDocs) -> EncodeResult:
    """Encode documents into a store, touching only those that changed.

    A document that has left a file or folder which is given again is dropped.
    A string is a path. A document in memory is a mapping with a `text`, and best an `id` by which to update it.

    Returns:
        How many documents were `added`, `updated`, `unchanged` and `removed`; the store's `chunks`; and `skipped`.

    Example:
        agentmem.encode_docs("handbook/", out="docs")
        agentmem.encode_docs([{"id": "hours", "text": "The depot opens at eight."}], out="docs")
    """
    return build.make(build.reporter)
