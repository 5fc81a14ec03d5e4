"""Reads EPUB, with a section for each chapter, in reading order."""

import posixpath
from urllib.parse import unquote
from xml.etree import ElementTree

from agentmem_stores.errors import InputError
from agentmem_stores.sources.files.archives import opened
from agentmem_stores.sources.files.html import by_paragraphs, declared_encoding, html_section
from agentmem_stores.sources.findings import Findings
from agentmem_stores.sources.sections import Section
from agentmem_stores.sources.text import decode_text

_LOCKED = "META-INF/encryption.xml"


def epub_sections(data: bytes, name: str, findings: Findings) -> list[Section]:
    sections = []
    with opened(data, name, "epub") as archive:
        container = ElementTree.fromstring(archive.read("META-INF/container.xml"))
        package_path = container.findall(".//{*}rootfile")[0].attrib["full-path"]
        package = ElementTree.fromstring(archive.read(package_path))
        links = {item.get("id"): unquote(item.attrib["href"]) for item in package.iterfind(".//{*}item")}
        locks = ElementTree.fromstring(archive.read(_LOCKED) if _LOCKED in archive.namelist() else "<none/>")
        encrypted = {unquote(part.attrib["URI"]) for part in locks.iterfind(".//{*}CipherReference")}
        for link in dict.fromkeys(links[item.get("idref")] for item in package.iterfind(".//{*}itemref")):
            if (path := posixpath.normpath(posixpath.join(posixpath.dirname(package_path), link))) in encrypted:
                raise InputError(f"{name} is encrypted; use a copy without DRM")
            chapter, place = archive.read(path), f"{name}#{link}"
            html = decode_text(chapter, place, declared_encoding(chapter) or "utf-8")
            sections.append(by_paragraphs(html_section(html, place, findings), f"#chapter={link}&"))
    return sections
