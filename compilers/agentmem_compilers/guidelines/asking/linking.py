"""Finding paraphrases. An encoder or a model proposes pairs; code vetoes them and does all the counting."""

from collections.abc import Iterator, Sequence

import numpy as np

from agentmem_compilers.guidelines.asking.caller import Caller, ReplySpec, list_of, object_of
from agentmem_compilers.progress import Note
from agentmem_stores.guidelines.database import Draft
from agentmem_stores.guidelines.grouping import put_link
from agentmem_stores.guidelines.records import Finding
from agentmem_stores.guidelines.wording import may_merge

_SAME_TEXT, _SAME_TRIGGER, _WORTH_ASKING = 0.85, 0.6, 0.6
_NEIGHBOURS, _SHOWN, _ROWS_A_BLOCK = 64, 12, 512
_GROUPING_SPEC = ReplySpec(
    "You are given numbered guidelines. Group those that give the same advice for the same situation. "
    'Reply with JSON only, such as {"groups": [[1, 3], [2, 5, 6]]}. Leave out any that repeat no other.',
    "groups",
    object_of(groups=list_of(list_of({"type": "integer", "minimum": 1, "maximum": _SHOWN}, _SHOWN), _SHOWN // 2)),
)


def link_paraphrases(draft: Draft, findings: Sequence[Finding], caller: Caller, *, by_model: bool) -> None:
    """Store a link between each pair of findings that are paraphrases. A finding in no pair stays as it is."""
    if len(findings) < 2:
        return
    pairs = _close_pairs(findings, caller, _WORTH_ASKING if by_model else _SAME_TEXT)
    for earlier, later in _confirmed(findings, pairs, caller) if by_model else pairs:
        if may_merge(findings[earlier].text, findings[later].text):
            put_link(draft, findings[earlier].key, findings[later].key)


def _close_pairs(findings: Sequence[Finding], caller: Caller, min_cosine: float) -> Iterator[tuple[int, int]]:
    """Yield the (earlier, later) indexes of similar findings.

    Triggers are compared separately, so that the same advice for two situations stays two guidelines.
    """
    encoder = caller.runtime.encoder
    texts, triggers = (
        encoder.documents([getattr(finding, name) for finding in findings]) for name in ("text", "trigger")
    )
    for start in range(0, len(findings), _ROWS_A_BLOCK):
        rows = slice(start, start + _ROWS_A_BLOCK)
        is_close = (texts[rows] @ texts.T >= min_cosine) & (triggers[rows] @ triggers.T >= _SAME_TRIGGER)  # [B, N]
        for later, row in enumerate(is_close, start):
            yield from ((earlier, later) for earlier in np.flatnonzero(row[:later])[:_NEIGHBOURS].tolist())


def _confirmed(
    findings: Sequence[Finding], pairs: Iterator[tuple[int, int]], caller: Caller
) -> Iterator[tuple[int, int]]:
    clusters: dict[int, list[int]] = {}
    placed: set[int] = set()
    for earlier, later in pairs:
        if later not in placed and earlier not in placed and len(clusters.get(earlier, ())) < _SHOWN:
            clusters.setdefault(earlier, [earlier]).append(later)
            placed.add(later)
    for members in clusters.values():
        lines = (
            f"{number}. When {findings[index].trigger}: {findings[index].text}"
            for number, index in enumerate(members, 1)
        )
        parsed = caller.ask(_GROUPING_SPEC, "\n".join(lines))
        if parsed.value is None:
            caller.runtime.progress(Note(f"some guidelines were left unmerged: {parsed.problem}", warning=True))
        unclaimed = dict(enumerate(members, 1))
        for numbers in (entry for entry in (parsed.value or {}).get("groups", ()) if isinstance(entry, list)):
            group = sorted(unclaimed.pop(number) for number in numbers if type(number) is int and number in unclaimed)
            yield from ((group[0], other) for other in group[1:])
