"""The earlier import path of `agentmem_stores.privacy.redaction`."""

from agentmem_stores.privacy.redaction import PLACEHOLDER, Redactor, redacted

__all__ = ["PLACEHOLDER", "Redactor", "redacted"]
