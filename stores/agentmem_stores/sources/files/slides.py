"""Reads PowerPoint's pptx, with a section for each slide and its speaker's notes."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

from agentmem_stores.sources.files.archives import opened
from agentmem_stores.sources.sections import Findings, Layout, Section, subscript, superscript


def pptx_sections(data: bytes, name: str, findings: Findings) -> list[Section]:
    from pptx import Presentation

    sections, unread = [], list[int]()
    with opened(data, name, "pptx") as archive:
        for number, slide in enumerate(Presentation(io.BytesIO(data)).slides, 1):
            if slide.element.get("show") in ("0", "false"):
                findings.notes.append(f"{name}: left out slide {number}, which is hidden")
                continue
            layout, title = Layout(), slide.shapes.title
            layout.move_to(f"#slide={number}")
            layout.heading(1, "" if title is None else _text(title.text_frame))
            unread += [number for shape in _shapes(slide.shapes) if shape != title and not _add_shape(shape, layout)]
            unread += [number] * len(slide.element.findall(".//{*}oMath"))
            if slide.has_notes_slide and (notes := slide.notes_slide.notes_text_frame) is not None:
                layout.paragraph(_text(notes))
            sections.append(layout.section())
        commented = sum(part.startswith("ppt/comments/") and part.endswith(".xml") for part in archive.namelist())
    slides = ", ".join(map(str, dict.fromkeys(unread)))
    findings.left_out(name, len(unread), f"picture(s), diagram(s) or equation(s), on slide {slides}")
    findings.left_out(name, commented, "slide(s)' comments")
    return sections


def _shapes(shapes: Iterable[Any]) -> Iterator[Any]:
    for shape in shapes:
        yield from _shapes(shape.shapes) if hasattr(shape, "shapes") else [shape]


def _add_shape(shape: Any, layout: Layout) -> bool:
    """Add the shape's text to the layout. Returns whether everything that the shape shows could be read."""
    if shape.has_text_frame:
        layout.paragraph(_text(shape.text_frame))
    elif getattr(shape, "has_table", False):
        layout.table([_text(cell.text_frame) for cell in row.cells] for row in shape.table.rows)
    elif getattr(shape, "has_chart", False):
        layout.paragraph(_text(shape.chart.chart_title.text_frame) if shape.chart.has_title else "")
        for plot in shape.chart.plots:
            rows = ([series.name, *("" if v is None else f"{v:.15g}" for v in series.values)] for series in plot.series)
            layout.table([["", *plot.categories], *rows])
        return all(len(plot.categories) for plot in shape.chart.plots)
    else:
        return hasattr(shape, "begin_x")  # A connector line has no content to lose.
    return True


def _text(frame: Any) -> str:
    lines, counts = [], dict[int, int]()
    for paragraph in frame.paragraphs:
        element, line = paragraph._p, ""
        counts = {level: count for level, count in counts.items() if level <= paragraph.level}
        if (numbered := element.find("{*}pPr/{*}buAutoNum")) is None:
            counts.pop(paragraph.level, None)
        elif paragraph.text.strip():
            counts[paragraph.level] = counts.get(paragraph.level, int(numbered.get("startAt", 1)) - 1) + 1
            line = f"{counts[paragraph.level]}. "
        for run in element:
            text = " " if run.tag.endswith("}br") else run.findtext("{*}t") or ""
            style: dict[str, str] = next((found.attrib for found in run.iterfind("{*}rPr")), {})
            if style.get("strike", "noStrike") == "noStrike" and text:
                shift = float(style.get("baseline", "0").rstrip("%"))
                line += superscript(text, line) if shift > 0 else subscript(text, line) if shift < 0 else text
        lines.append(line)
    return "\n".join(filter(str.strip, lines))
