"""An import path of an earlier release."""

from agentmem_compilers.documents.build import EncodeResult, encode_documents
from agentmem_compilers.documents.settings import EncodeSettings

__all__ = ["EncodeResult", "EncodeSettings", "encode_documents"]
