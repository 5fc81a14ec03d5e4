"""Content hashes, which builds use in place of timestamps to tell whether anything changed."""

import hashlib
import json


def canonical_json(value: object) -> str:
    """Serialise a value in one fixed way: with sorted keys, no spaces, and in ASCII."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


def content_hash(*parts: object) -> str:
    """Hash any mix of bytes and JSON values, and return the first 128 bits of the SHA-256 as hex."""
    digest = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else canonical_json(part).encode()
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()[:32]
