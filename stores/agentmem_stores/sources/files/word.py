"""Reads Word's docx with mammoth. What mammoth would drop, such as equations, is first rewritten as plain text."""

import io
import re
import zipfile
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from agentmem_stores.sources.files.archives import opened
from agentmem_stores.sources.files.equations import linear
from agentmem_stores.sources.files.html import by_paragraphs, html_section
from agentmem_stores.sources.files.numbering import Numbering
from agentmem_stores.sources.findings import Findings
from agentmem_stores.sources.sections import Section

_TEXT_PARTS = re.compile(r"word/(document\d*|footnotes|endnotes)\.xml")
_STYLES = "p[style-name='Title'] => h1:fresh"


def docx_section(data: bytes, name: str, findings: Findings) -> Section:
    import mammoth

    with opened(data, name, "docx") as archive:
        parts = {part: ElementTree.fromstring(archive.read(part)) for part in archive.namelist() if _is_read(part)}
        numbering = Numbering(parts.get("word/numbering.xml"), parts.get("word/styles.xml"))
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


def _prepared(root: Element, numbering: Numbering) -> bytes:
    namespace = root.tag[: root.tag.index("}") + 1]
    for mark in root.findall(".//{*}rPr/{*}vanish") + root.findall(".//{*}rPr/{*}dstrike"):
        mark.tag = f"{namespace}strike"
    for equation in root.findall(".//{*}oMathPara") + root.findall(".//{*}oMath"):
        _become_run(equation, linear(equation), namespace)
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
