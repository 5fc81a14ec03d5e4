"""Every link in the manual leads to a file of the project, and every anchor to a heading."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("engines/*/README.md")])


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them: a repeated heading gets a number."""
    seen, found, parsed = Counter(), set(), tokens(page)
    for opening, inline in pairwise(parsed):
        if opening.type == "heading_open":
            text = "".join(child.content for child in inline.children).lower()
            name = re.sub(r"[^\w\- ]", "", text).replace(" ", "-")
            found.add(f"{name}-{seen[name]}" if seen[name] else name)
            seen[name] += 1
    return found


def broken_links(page):
    children = (child for token in tokens(page) for child in token.children or ())
    for link in filter(None, (child.attrs.get("href") or child.attrs.get("src") for child in children)):
        if (parts := urlsplit(link)).scheme:
            continue
        target = page.parent / unquote(parts.path) if parts.path else page
        if not target.exists() or (parts.fragment and unquote(parts.fragment) not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_has_no_broken_link(page):
    assert not [*broken_links(page)]


def test_a_missing_file_or_heading_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text("# One `b`\n\n[x](#one-b) [y](#two) ![z](c.svg) `[code](d.md)`")
    assert [*broken_links(page)] == ["#two", "c.svg"]
