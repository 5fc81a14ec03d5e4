"""Reads and writes ACE's playbook format: level-two headings, and one bullet a line with its id and counters."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agentmem_stores.errors import InputError
from agentmem_stores.sources.records import Records
from agentmem_stores.sources.text import display_name, read_text

MAX_BULLET_CHARACTERS = 20_000
BULLET = r"\[([^\[\]\s]{1,80})\]\s{0,9}helpful ?= ?(\d{1,9})[\s,]{1,9}harmful ?= ?(\d{1,9})\s{0,9}::(.*)"
_LINE = re.compile(rf"(?:[-*] )?{BULLET}", re.IGNORECASE)
_HEADING = re.compile(r"#{1,6}\s+(.*)")


@dataclass(frozen=True)
class Bullet:
    id: str
    section: str
    text: str
    helpful: int = 0
    harmful: int = 0


def read_bullets(path: Path, *, encoding: str = "utf-8", skip_bad: bool = False) -> Records[Bullet]:
    """Read a playbook. A line right under a bullet continues it, as ACE's curator writes bullets of several lines."""
    name, bullets, section = display_name(path), Records[Bullet](), "OTHERS"
    blocks: list[tuple[int, str, list[str]]] = []
    is_open = False
    for number, line in enumerate(map(str.strip, read_text(path, encoding).split("\n")), 1):
        if heading := _HEADING.fullmatch(line):
            section = heading[1].strip("# ")
        elif line and is_open and not re.match(r"(?i)(?:[-*] )?\[[^\]]*\]\s*(helpful|harmful|::)", line):
            blocks[-1][2].append(line)
        elif line:
            blocks.append((number, section, [line]))
        is_open = bool(line) and not heading and bool(_LINE.match(blocks[-1][2][0]))
    for number, section, lines in blocks:
        match = _LINE.fullmatch(" ".join(lines))
        if match and 0 < len(match[4].strip()) <= MAX_BULLET_CHARACTERS:
            bullets.items.append(Bullet(match[1], section, match[4].strip(), int(match[2]), int(match[3])))
            bullets.places.append(f"{name}:{number}")
        elif not bullets.items and "::" not in lines[0] and "[" not in lines[0][:3]:
            bullets.notes.append(f"{name}:{number}: text above the first bullet was read as a title")
        else:
            shape = f"`[id] helpful=N harmful=N :: text`, with 1 to {MAX_BULLET_CHARACTERS:,} characters of text"
            bullets.skipped.append(problem := f"{name}:{number}: a bullet must be {shape}")
            if not skip_bad:
                raise InputError(problem)
    if not bullets.items:
        raise InputError(f"{name} holds no bullets of the form `[id] helpful=N harmful=N :: text`")
    return bullets


def playbook_text(bullets: Sequence[Bullet]) -> str:
    sections: dict[str, list[str]] = {}
    for bullet in bullets:
        line = f"[{bullet.id}] helpful={bullet.helpful} harmful={bullet.harmful} :: {bullet.text}\n"
        sections.setdefault(bullet.section, []).append(line)
    return "\n".join(f"## {section}\n{''.join(lines)}" for section, lines in sections.items())
