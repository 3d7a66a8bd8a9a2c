"""Tables for the terminal."""

from collections.abc import Sequence


def as_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Aligns each column by its "<" or ">" in `alignments`, and escapes control characters."""
    cells = [[c if c.isprintable() else repr(c)[1:-1] for c in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = "  ".join(f"{{:{a}{width}}}" for a, width in zip(alignments, widths, strict=True))
    return "\n".join(formats.format(*row).rstrip() for row in cells)
