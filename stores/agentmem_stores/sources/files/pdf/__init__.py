"""A PDF holds placed glyphs and no more. `lines` reads them, `blocks` finds tables and columns, `pages` joins them."""
