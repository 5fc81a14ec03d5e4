"""Small files in the formats that users bring."""

import io
import json
import zipfile
from xml.sax.saxutils import escape

import openpyxl
import pypdf
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

_WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
_FONT = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}


def pdf(*pages, password=None):
    """An empty text is a page with nothing to read, as in a scan. Bytes are a page's own drawing commands."""
    writer = pypdf.PdfWriter()
    for text in pages:
        page, content = writer.add_blank_page(600, 800), DecodedStreamObject()
        font = DictionaryObject({NameObject(key): NameObject(value) for key, value in _FONT.items()})
        fonts = DictionaryObject({NameObject("/F1"): font})
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): fonts})
        content.set_data(text if isinstance(text, bytes) else placed((50, 700, text)))
        page.replace_contents(content)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-256")
    writer.write(data := io.BytesIO())
    return data.getvalue()


def placed(*texts):
    """Drawing commands for each (x, y, text), with the text's size after it if that is not 12."""
    return "".join(f"BT /F1 {[*size, 12][0]} Tf {x} {y} Td ({text}) Tj ET\n" for x, y, text, *size in texts).encode()


def xlsx(**sheets):
    """A cell may be a pair of a value and its number format."""
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for number, row in enumerate(rows, 1):
            for column, cell in enumerate(row, 1):
                value, format = cell if isinstance(cell, tuple) else (cell, None)
                written = sheet.cell(number, column, value)
                written.number_format = format or written.number_format
    book.save(data := io.BytesIO())
    return data.getvalue()


def zipped(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return data.getvalue()


def docx_of(**parts):
    """From the inner XML of its parts."""
    spaces = f'xmlns:w="{_WORD}" xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math"'
    parts["document"] = f"<w:body>{parts['document']}</w:body>"
    return zipped({f"word/{name}.xml": f"<w:{name} {spaces}>{xml}</w:{name}>" for name, xml in parts.items()})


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
