"""Small files in the formats that users bring."""

import io
import json
import zipfile
from xml.sax.saxutils import escape

import pypdf
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

_WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
_FONT = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}


def pdf(*pages, password=None):
    """An empty text is a page with nothing to read, as in a scan."""
    writer = pypdf.PdfWriter()
    for text in pages:
        page, content = writer.add_blank_page(600, 800), DecodedStreamObject()
        font = DictionaryObject({NameObject(key): NameObject(value) for key, value in _FONT.items()})
        fonts = DictionaryObject({NameObject("/F1"): font})
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): fonts})
        content.set_data(f"BT /F1 12 Tf 50 700 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-256")
    writer.write(data := io.BytesIO())
    return data.getvalue()


def docx(*blocks):
    """A text is a paragraph, and a list of rows is a table."""

    def xml(block):
        if isinstance(block, str):
            return f"<w:p><w:r><w:t>{escape(block)}</w:t></w:r></w:p>"
        rows = ("".join(f"<w:tc>{xml(cell)}</w:tc>" for cell in row) for row in block)
        return "<w:tbl>" + "".join(f"<w:tr>{row}</w:tr>" for row in rows) + "</w:tbl>"

    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        body = "".join(map(xml, blocks))
        archive.writestr("word/document.xml", f'<w:document xmlns:w="{_WORD}"><w:body>{body}</w:body></w:document>')
    return data.getvalue()


def write(path, content):
    """Bytes, text, or a list of records as JSON Lines."""
    if isinstance(content, list):
        content = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def holders(folder, needle):
    """The files under a folder whose bytes include these."""
    return [path.name for path in folder.rglob("*") if path.is_file() and needle in path.read_bytes()]
