"""What a reader has to tell about the parts that it left out."""

from dataclasses import dataclass, field


@dataclass
class Findings:
    """`skipped` has bad records; `warnings`, anything else that was left out; `notes`, what is merely of interest."""

    skipped: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def left_out(self, name: str, count: int, what: str) -> None:
        if count:
            self.warnings.append(f"{name}: left out {count} {what}")
