"""An import path of an earlier release."""

from agentmem_compilers.documents.settings import EncodeSettings

__all__ = ["EncodeSettings"]
