"""Collects a reader's messages about the parts of a file that it left out."""

from dataclasses import dataclass, field


@dataclass
class Findings:
    """`skipped` lists bad records, `warnings` other content that was left out, and `notes` harmless omissions."""

    skipped: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def left_out(self, name: str, count: int, what: str) -> None:
        if count:
            self.warnings.append(f"{name}: left out {count} {what}")
