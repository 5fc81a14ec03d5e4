"""Reads PDF, which stores only positioned glyphs.

`lines` groups the glyphs into lines, `blocks` finds paragraphs, tables and columns, and `pages` joins the pages.
"""
