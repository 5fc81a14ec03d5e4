"""Exporting a store as JSON, a marked section of Markdown, an ACE playbook, or SKILL.md folders."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import yaml

from agentmem_compilers.guidelines.delivery.deliverer import as_text
from agentmem_compilers.guidelines.delivery.project import BEGIN, END, NOT_IN_A_LESSON
from agentmem_stores.atomic import write_file
from agentmem_stores.errors import InputError
from agentmem_stores.guidelines.playbook import Playbook
from agentmem_stores.guidelines.records import OPTIMIZATION, RECOVERY, STRATEGY, Guideline
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.playbooks import Bullet, playbook_text
from agentmem_stores.sources.skills import MAX_DESCRIPTION
from agentmem_stores.sources.text import decode_text, read_bytes

FORMATS = ("json", "markdown", "ace", "skill")
SECTIONS = {
    STRATEGY: ("STRATEGIES & INSIGHTS", "sai"),
    RECOVERY: ("COMMON MISTAKES TO AVOID", "err"),
    OPTIMIZATION: ("PROBLEM-SOLVING HEURISTICS", "prob"),
}
_OUR_SKILL = {"generated-by": "agentmem export"}
_CITABLE_ID = re.compile(r"[a-z]{3,}-\d{5}")  # the only ids that ACE's generator recognises
_ACE_NUMBERS = 100_000  # an id has five digits
# As in CommonMark, a backslash escapes the next sign, and a span of code ends at a run of as many backticks.
_CODE_OR_TAG = re.compile(r"\\[\\`<]|(`+)(?!`)(?:.*?(?<!`)\1(?!`))?|(?P<tag><(?=[!?]|/?[a-zA-Z].*>)|^<(?=/?[a-zA-Z]))")


def exported(playbook: Playbook, format: str, *, min_tasks: int = 0, everything: bool = False) -> list[Guideline]:
    """Choose the guidelines to export. Only JSON and ACE include harmful and outweighed advice, with its counts."""
    if format not in FORMATS:
        raise InputError(f"--format must be one of {', '.join(FORMATS)}, not {format!r}")
    if everything and format != "json":
        raise InputError("--all goes with --format json, the one format that shows a status")
    pool = playbook.guidelines if everything else playbook.active if format in ("json", "ace") else playbook.usable()
    return [guideline for guideline in pool if guideline.pinned or guideline.tasks >= min_tasks]


def export_text(guidelines: Sequence[Guideline], format: str, *, everything: bool = False) -> str:
    if format == "json":
        records = [guideline.record() if everything else guideline.shared_record() for guideline in guidelines]
        return json.dumps(records, indent=2, ensure_ascii=False) + "\n"
    if format == "ace":
        return playbook_text(_bullets(guidelines))
    if format == "markdown":
        return f"{BEGIN}\n{_markdown(guidelines)}{END}\n"
    raise InputError("--format skill needs --out, the folder for the skills")


def export_files(
    guidelines: Sequence[Guideline], format: str, out: Path, *, everything: bool = False
) -> dict[Path, bytes | None]:
    """Return the new content of each file that is out of date. None marks a skill of an earlier export to delete."""
    if out.exists() and out.is_dir() != (format == "skill"):
        raise InputError(f"--out {out} must be a {'folder' if format == 'skill' else 'file'} for --format {format}")
    files: dict[Path, bytes | None]
    if format == "skill":
        exported_earlier = [
            path for path in sorted(out.glob("*/SKILL.md")) if yaml.safe_dump(_OUR_SKILL).encode() in read_bytes(path)
        ]
        files = dict.fromkeys(exported_earlier) | {
            out / name / "SKILL.md": text.encode() for name, text in _skills(guidelines).items()
        }
        if foreign := [path for path in files if path.exists() and path not in exported_earlier]:
            raise InputError(f"{foreign[0]} was not written by an export; move it, or choose another --out")
    else:
        text = export_text(guidelines, format, everything=everything)
        files = {out: _with_section(out, text) if format == "markdown" and out.exists() else text.encode()}
    return {path: data for path, data in files.items() if not path.exists() or read_bytes(path) != data}


def write_export(files: dict[Path, bytes | None]) -> None:
    for path, data in files.items():
        if data is None:
            path.unlink()
            if not any(path.parent.iterdir()):
                path.parent.rmdir()
        else:
            mode = path.stat().st_mode if path.exists() else None
            write_file(path.resolve(), data)  # CLAUDE.md is often a link to AGENTS.md
            if mode:
                path.chmod(mode)


def _with_section(path: Path, section: str) -> bytes:
    """Return the file's bytes with our marked section added or replaced.

    Every byte outside the marks stays as it is.
    """
    data = read_bytes(path)
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InputError(f"{path} is UTF-16; save it as UTF-8")
    decode_text(data, str(path))
    newline = b"\r\n" if b"\r\n" in data else b"\n"
    encoded = section.encode().replace(b"\n", newline)
    begins, ends = ([*re.finditer(f"{NOT_IN_A_LESSON}({mark})".encode(), data)] for mark in (BEGIN, END))
    if not begins and not ends:
        if data and not data.endswith(b"\n"):
            data += newline
        return data + newline + encoded if data else encoded
    if len(begins) != 1 or len(ends) != 1 or begins[0].start(1) > ends[0].start(1):
        raise InputError(f"{path} must have {BEGIN} once, and then {END} once; mend it and export again")
    return data[: begins[0].start(1)] + encoded.rstrip() + data[ends[0].end(1) :]


def _markdown(guidelines: Sequence[Guideline]) -> str:
    """Escape what would open an HTML comment or tag, and so hide text. Code is left exactly as it is."""
    lines = [
        _CODE_OR_TAG.sub(lambda match: "\\<" if match["tag"] else match[0], guideline.line) for guideline in guidelines
    ]
    return as_text(lines) + "\n" if lines else ""


def _bullets(guidelines: Sequence[Guideline]) -> list[Bullet]:
    """An imported bullet keeps its section and id. Any other gets a number from its guideline's id, so it is stable."""
    if len(guidelines) >= _ACE_NUMBERS:
        raise InputError(f"an ACE playbook holds fewer than {_ACE_NUMBERS:,} bullets; raise --min-tasks")
    ids: dict[str, str] = {}
    taken: set[str] = set()
    for guideline in sorted(guidelines, key=lambda guideline: (not guideline.playbook_id, guideline.id)):
        id, number = guideline.playbook_id, int(content_hash(guideline.id), 16)
        while not _CITABLE_ID.fullmatch(id) or id in taken:
            id, number = f"{SECTIONS[guideline.type][1]}-{number % _ACE_NUMBERS:05}", number + 1
        taken.add(ids.setdefault(guideline.id, id))
    bullets = [
        Bullet(
            ids[guideline.id],
            guideline.section or SECTIONS[guideline.type][0],
            guideline.line,
            guideline.helpful,
            guideline.harmful,
        )
        for guideline in guidelines
    ]
    return sorted(bullets, key=lambda bullet: bullet.section)


def _skills(guidelines: Sequence[Guideline]) -> dict[str, str]:
    """Return SKILL.md texts by name: one for each tool that has guidelines, and one for each type of the rest."""
    groups: defaultdict[str, list[Guideline]] = defaultdict(list)
    for guideline in guidelines:
        slug = re.sub(r"[^a-z0-9]+", "-", guideline.topic.lower())[-50:].strip("-")
        groups[f"{slug or guideline.type}-guidelines"].append(guideline)
    skills = {}
    for name, members in groups.items():
        cases = "; ".join(dict.fromkeys(guideline.trigger or guideline.text for guideline in members))
        fields = {
            "name": name,
            "description": f"Lessons from earlier runs. Use when: {cases}"[:MAX_DESCRIPTION],
            "metadata": _OUR_SKILL,
        }
        skills[name] = f"---\n{yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)}---\n\n{_markdown(members)}"
    return skills
