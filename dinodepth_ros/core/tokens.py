"""Parses user-typed lists. Launch files import this, so it uses only the standard library."""

import re


def split_tokens(text: str) -> tuple[str, ...]:
    """Split `text` at whitespace and commas, discarding brackets and quotes."""
    return tuple(re.findall(r"""[^\s,\[\]'"]+""", text))
