"""Tables for the terminal and for notebooks."""

import abc
import html
from collections.abc import Sequence
from typing import ClassVar


def as_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Aligns each column by its "<" or ">" in `alignments`, and escapes control characters."""
    cells = [[c if c.isprintable() else repr(c)[1:-1] for c in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = "  ".join(f"{{:{a}{width}}}" for a, width in zip(alignments, widths, strict=True))
    return "\n".join(formats.format(*row).rstrip() for row in cells)


class TableOfRows(abc.ABC):
    """Prints itself as a table, in a terminal and in a notebook."""

    _header: ClassVar[tuple[str, ...]]
    _alignments: ClassVar[str]

    @abc.abstractmethod
    def _cells(self) -> list[tuple[str, ...]]: ...

    def __repr__(self) -> str:
        return as_table([self._header, *self._cells()], self._alignments)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "".join(line("td", cells) for cells in self._cells())
        return f"<table><thead>{line('th', self._header)}</thead><tbody>{body}</tbody></table>"
