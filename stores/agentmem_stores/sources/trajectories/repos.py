"""Finds the name of the repository that a run worked in."""

import re
from typing import Any

_FIELDS = ("repository_url", "repo", "repository", "cwd", "directory", "working_dir")
_HOLDERS = ("git", "payload", "metadata", "instance", "info")
_SWE_BENCH_ID = re.compile(r"[\w.-]+?__([\w.-]+)-\d+")
_HOME = re.compile(r"(?i)(?:[a-z]:)?/(?:home|users)/[^/]+|/root|~")
_EVENTS_SEARCHED, _MAX_DEPTH, _MAX_NAME = 20, 3, 100


def repo_name(location: str) -> str:
    """The repository's name in a folder path, a URL or `owner/name`.

    A home folder gives no name, since it is not a repository and is named after a person.
    """
    location = location.strip().replace("\\", "/").rstrip("/")
    name = "" if _HOME.fullmatch(location) else re.split("[/:]", location)[-1]
    return name.removesuffix(".git").casefold()[:_MAX_NAME].strip(".")


def repo_of(record: dict[str, Any], task_id: str) -> str:
    """Take the name from a SWE-bench id, or else from a field of the record or of one of its first events."""
    if match := _SWE_BENCH_ID.fullmatch(task_id):
        return repo_name(match[1])
    events = [event for value in record.values() if isinstance(value, list) for event in value[:_EVENTS_SEARCHED]]
    holders = level = [holder for holder in (record, *events) if isinstance(holder, dict)]
    for _ in range(_MAX_DEPTH):
        level = [holder[name] for holder in level for name in _HOLDERS if isinstance(holder.get(name), dict)]
        holders = holders + level
    locations = (holder[name] for name in _FIELDS for holder in holders if isinstance(holder.get(name), str))
    return next(filter(None, map(repo_name, locations)), "")
