"""Documents as text: from files to a store (`encode-docs`), and from its passages to a prompt."""

from agentmem_stores.artifact_kinds import DOCUMENT_STORE

KIND = DOCUMENT_STORE
