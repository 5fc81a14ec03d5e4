"""Reads Word's docx with mammoth. What mammoth would drop, such as equations, is first rewritten as plain text."""

import io
import re
import zipfile
from collections import defaultdict
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from agentmem_stores.sources.files.archives import opened
from agentmem_stores.sources.files.html import by_paragraphs, html_section
from agentmem_stores.sources.sections import Findings, Section

_TEXT_PARTS = re.compile(r"word/(document\d*|footnotes|endnotes)\.xml")
_STYLES = "p[style-name='Title'] => h1:fresh"
_FORMS = {
    "f": "{num}/{den}",
    "sSup": "{e}^{sup}",
    "sSub": "{e}_{sub}",
    "sSubSup": "{e}_{sub}^{sup}",
    "rad": "{deg}√{e}",
    "func": "{fName} {e}",
    "limLow": "{e}_{lim}",
    "nary": "_{sub}^{sup} {e}",
}
_BRACKETS = {"begChr": "(", "sepChr": "|", "endChr": ")"}
_SEPARATORS = {"m": "; ", "mr": ", ", "eqArr": "; ", "oMathPara": "; "}
_LEVELS = 9
_MAX_STYLE_DEPTH = 16
_ROMAN = dict(m=1000, cm=900, d=500, cd=400, c=100, xc=90, l=50, xl=40, x=10, ix=9, v=5, iv=4, i=1)  # noqa: C408


def docx_section(data: bytes, name: str, findings: Findings) -> Section:
    import mammoth

    with opened(data, name, "docx") as archive:
        parts = {part: ElementTree.fromstring(archive.read(part)) for part in archive.namelist() if _is_read(part)}
        numbering = _Numbering(parts.get("word/numbering.xml"), parts.get("word/styles.xml"))
        with zipfile.ZipFile(prepared := io.BytesIO(), "w") as copy:
            for part in dict.fromkeys(archive.namelist()):
                is_text = _TEXT_PARTS.fullmatch(part)
                copy.writestr(part, _prepared(parts[part], numbering) if is_text else archive.read(part))
        without_bytes = mammoth.images.img_element(lambda image: {})
        html = mammoth.convert_to_html(prepared, convert_image=without_bytes, style_map=_STYLES).value
    for tag, what in (("comment", "comment(s)"), ("chart", "chart(s)"), ("OLEObject", "embedded object(s)")):
        findings.left_out(name, sum(len(root.findall(f".//{{*}}{tag}")) for root in parts.values()), what)
    for part, root in parts.items():
        if re.match("word/(header|footer)", part) and (text := "".join(t.text or "" for t in root.iterfind(".//{*}t"))):
            findings.notes.append(f"{name}: left out the header or footer {text[:80]!r}")
    return by_paragraphs(html_section(html, name, findings))


def _is_read(part: str) -> bool:
    return bool(_TEXT_PARTS.fullmatch(part) or re.fullmatch(r"word/(numbering|styles|comments|\w+er\d*)\.xml", part))


def _prepared(root: Element, numbering: "_Numbering") -> bytes:
    namespace = root.tag[: root.tag.index("}") + 1]
    for mark in root.findall(".//{*}rPr/{*}vanish") + root.findall(".//{*}rPr/{*}dstrike"):
        mark.tag = f"{namespace}strike"
    for equation in root.findall(".//{*}oMathPara") + root.findall(".//{*}oMath"):
        _become_run(equation, _linear(equation), namespace)
    for paragraph in root.findall(f".//{namespace}p"):
        if (properties := paragraph.find("{*}pPr")) is not None and (label := numbering.next_label(properties)):
            # List id 0 means "not in a list", which keeps mammoth from numbering the paragraph again.
            properties[:] = [child for child in properties if child.tag != f"{namespace}numPr"]
            unlisted = SubElement(properties, f"{namespace}numPr")
            unlisted.extend(Element(f"{namespace}{tag}", {f"{namespace}val": "0"}) for tag in ("ilvl", "numId"))
            paragraph.insert(1, _become_run(Element(""), f"{label} ", namespace))
    return bytes(ElementTree.tostring(root))


def _become_run(element: Element, text: str, namespace: str) -> Element:
    element.clear()
    element.tag, SubElement(element, f"{namespace}t").text = f"{namespace}r", text
    return element


def _linear(element: Element) -> str:
    """Writes Office's equations on one line, as in (a+b)/2."""
    tag = element.tag.rpartition("}")[2]
    if tag == "t" or tag == "del" or tag.endswith("Pr"):
        return element.text or "" if tag == "t" else ""
    if form := _FORMS.get(tag):
        parts = {name: _grouped(element.find(f"{{*}}{name}")) for name in re.findall(r"{(\w+)}", form)}
        sign = _value_of(element, "naryPr/{*}chr", "∫") if tag == "nary" else ""
        return sign + form.format(**parts).removeprefix("_^")
    texts = filter(None, map(_linear, element))
    if tag == "d":
        opening, between, closing = (_value_of(element, f"dPr/{{*}}{name}", usual) for name, usual in _BRACKETS.items())
        return opening + between.join(texts) + closing
    return _SEPARATORS.get(tag, "").join(texts)


def _grouped(part: Element | None) -> str:
    text = "" if part is None else _linear(part)
    return text if re.fullmatch(r"[\d.]*|[^\W\d]+|\([^()]*\)", text) else f"({text})"


class _Numbering:
    """Computes the numbers of lists and headings, which Word does not store."""

    def __init__(self, numbering: Element | None, styles: Element | None) -> None:
        self._lists = _by_attribute(numbering, "num", "numId")
        self._definitions = _by_attribute(numbering, "abstractNum", "abstractNumId")
        self._styles = _by_attribute(styles, "style", "styleId")
        # Lists that share a definition share their counters, unless one sets its own start.
        self._counts: defaultdict[str, dict[int, int]] = defaultdict(dict)
        self._begun: set[tuple[str, int]] = set()

    def next_label(self, properties: Element) -> str:
        """The label of the next paragraph, such as "2.1" or "(b)". It is empty if the paragraph has no number."""
        list_id, depth = self._inherited(properties, "numId"), int(self._inherited(properties, "ilvl") or 0)
        if (word_list := self._lists.get(list_id)) is None or not 0 <= depth < _LEVELS:
            return ""
        definition, overrides = _value_of(word_list, "abstractNumId"), _by_attribute(word_list, "lvlOverride", "ilvl")
        levels = _by_attribute(self._definitions.get(definition), "lvl", "ilvl")
        levels |= {key: level for key, override in overrides.items() for level in override.iterfind("{*}lvl")}
        if (level := levels.get(str(depth))) is None:
            return ""

        def start(level_index: int) -> int:
            return int(_value_of(levels.get(str(level_index)), "start", "1"))

        counts = self._counts[definition] = {d: n for d, n in self._counts[definition].items() if d <= depth}
        restart = "" if (list_id, depth) in self._begun else _value_of(overrides.get(str(depth)), "startOverride")
        counts[depth] = int(restart) if restart else counts.get(depth, start(depth) - 1) + 1
        self._begun.add((list_id, depth))

        def number(mark: re.Match[str]) -> str:
            level_index = int(mark[1]) - 1
            return _spelled(
                counts.get(level_index, start(level_index)), _value_of(levels.get(str(level_index)), "numFmt")
            )

        return "" if _value_of(level, "numFmt") == "bullet" else re.sub(r"%(\d)", number, _value_of(level, "lvlText"))

    def _inherited(self, properties: Element, name: str) -> str:
        found, style = _value_of(properties, f"numPr/{{*}}{name}"), self._styles.get(_value_of(properties, "pStyle"))
        for _ in range(_MAX_STYLE_DEPTH):
            found = found or _value_of(style, f"pPr/{{*}}numPr/{{*}}{name}")
            style = self._styles.get(_value_of(style, "basedOn"))
        return found


def _value_of(element: Element | None, path: str, default: str = "") -> str:
    """The `val` attribute of the child at `path`."""
    child = None if element is None else element.find(f"{{*}}{path}")
    return default if child is None else _attribute(child, "val")


def _attribute(element: Element, name: str) -> str:
    return next((value for key, value in element.items() if key.endswith(f"}}{name}")), "")


def _by_attribute(parent: Element | None, tag: str, name: str) -> dict[str, Element]:
    return {} if parent is None else {_attribute(child, name): child for child in parent.iterfind(f"{{*}}{tag}")}


def _spelled(number: int, format: str) -> str:
    if not 0 < number < 4000 or not format.endswith(("Letter", "Roman")):
        return str(number)
    text = ""
    if format.endswith("Letter"):  # After z come aa and bb.
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    else:
        for letters, worth in _ROMAN.items():
            text, number = text + letters * (number // worth), number % worth
    return text.upper() if format.startswith("upper") else text
