"""What an extraction did, and what it left out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from agentmem_compilers.guidelines.asking.extraction import EpisodeReport
from agentmem_compilers.progress import Note

_LISTED = 10


@dataclass
class ExtractResult:
    """`episodes` to `withheld` describe the distinct runs in the logs given. `guidelines` is the store's total.

    A dry run fills `estimated_calls` and `estimated_tokens` in place of `model_calls`.
    """

    episodes: int = 0
    tool_calls: int = 0
    successes: int = 0
    failures: int = 0
    unknown: int = 0
    infrastructure: int = 0
    formats: dict[str, int] = field(default_factory=dict)
    duplicates: int = 0
    held_out: int = 0
    forgotten: int = 0
    cut_texts: int = 0
    withheld: list[str] = field(default_factory=list)
    new_episodes: int = 0
    retracted: int = 0
    guidelines: int = 0
    added: int = 0
    held: int = 0
    conflicts: int = 0
    model_calls: int = 0
    estimated_calls: int = 0
    estimated_tokens: int = 0
    stale: bool = False
    skipped: list[str] = field(default_factory=list)
    extractions: list[EpisodeReport] = field(default_factory=list)
    read: list[Path] = field(default_factory=list)

    @property
    def unfinished(self) -> list[EpisodeReport]:
        """The episodes that got no valid reply. The next run tries them again."""
        return [report for report in self.extractions if report.problem]

    @property
    def answered(self) -> list[EpisodeReport]:
        """The episodes that the model was asked about, and gave valid replies for."""
        return [report for report in self.extractions if not report.problem and report.moments != 0]

    def record(self) -> dict[str, Any]:
        """Return the fields that `extract-guidelines --json` prints."""
        return {name: value for name, value in asdict(self).items() if name != "read"} | {
            "unfinished": len(self.unfinished)
        }

    def notes(self) -> Iterator[Note]:
        yield from (Note(f"skipped {line}", warning=True) for line in self.skipped[:_LISTED])
        answered = self.answered
        reasons = Counter(rejection["reason"] for report in answered for rejection in report.rejected)
        cut = [report for report in answered if report.left_out or report.shortened]
        steps = f"{sum(r.left_out for r in cut):,} step(s) left out, {sum(r.shortened for r in cut):,} shortened"
        for count, text, is_warning in (
            (len(self.skipped[_LISTED:]), "more were skipped; --json lists all", True),
            (self.duplicates, "episode(s) repeat another, and count once", False),
            (self.held_out, "episode(s) are of held-out tasks, and teach nothing", False),
            (self.forgotten, "episode(s) were forgotten, and stay so; --force learns them again", False),
            (self.infrastructure, "episode(s) ended in an infrastructure failure, and teach nothing", False),
            (self.unknown, "episode(s) have no known outcome; --outcomes FILE gives one", False),
            (self.cut_texts, "long text(s) were stored with their middle cut out", False),
            (len(self.withheld), f"stretch(es) of steps were withheld, such as {''.join(self.withheld[:1])}", False),
            (len(cut), f"episode(s) were cut to fit the context: {steps}", True),
            *((count, f"proposal(s) were dropped: {reason}", True) for reason, count in reasons.most_common()),
            (sum(not report.kept for report in answered), f"of {len(answered):,} episode(s) gave no guideline", False),
            (sum(report.moments == 0 for report in self.extractions), "episode(s) hold no moment to word", False),
            (self.conflicts, "pair(s) of guidelines conflict; see `agentmem review`", False),
        ):
            if count:
                yield Note(f"{count:,} {text}", is_warning)
