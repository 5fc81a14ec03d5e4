"""From files to a document store: `encode-docs`."""

from agentmem_stores.artifact_kinds import DOCUMENT_STORE as KIND  # noqa: F401  # MOVED
