"""Findings that read as text, in a notebook and as JSON."""

import dataclasses
import enum
import html
import json
import math
import platform
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np

from ._arrays import as_numbers, is_traced
from ._version import __version__

FORMAT_VERSION = 1


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]

    @property
    def cells(self) -> list[list[str]]:
        return [[_cell(value) for value in row] for row in (self.header, *self.rows)]

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.cells, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)) for row in self.cells)
        return "\n".join(f"  {line}".rstrip() for line in lines)

    def html(self) -> str:
        def line(row: list[str], tag: str) -> str:
            cells = (f'<{tag} style="text-align: left">{html.escape(x)}</{tag}>' for x in row)
            return f"<tr>{''.join(cells)}</tr>"

        header, *rows = self.cells
        return f"<table>{line(header, 'th')}{''.join(line(row, 'td') for row in rows)}</table>"


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


class Report:
    """The base of the reports, which are dataclasses of plain numbers and NumPy arrays."""

    def _blocks(self) -> list[str | Table]:
        """The conclusion in a sentence, and then tables and remarks."""
        raise NotImplementedError

    def _shown(self) -> list[str | Table]:
        return [b for b in self._blocks() if not isinstance(b, Table) or b.rows]

    def __repr__(self) -> str:
        return "\n\n".join(b.text() if isinstance(b, Table) else b for b in self._shown())

    def _repr_html_(self) -> str:
        first, *rest = self._shown()
        parts = (b.html() if isinstance(b, Table) else f"<p>{html.escape(b)}</p>" for b in rest)
        body = f"<p><b>{html.escape(str(first))}</b></p>{''.join(parts)}"
        # A notebook would otherwise typeset whatever stands between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'

    def to_dict(self) -> dict[str, Any]:
        """The findings as JSON's own types, with None for a number that is not finite."""
        head = {"format_version": FORMAT_VERSION, "report": type(self).__name__}
        return head | {"summary": self._blocks()[0]} | _plain(self)

    def to_json(self) -> str:
        """`to_dict` as strict JSON."""
        return json.dumps(self.to_dict(), indent=1, allow_nan=False)


class Verdict(Report):
    """A report that passes or fails. It is true if it is `ok`."""

    ok: bool

    def __bool__(self) -> bool:
        return self.ok


def _plain(x: Any) -> Any:
    if dataclasses.is_dataclass(x):
        x = {f.name: getattr(x, f.name) for f in dataclasses.fields(x) if f.repr}
    if isinstance(x, np.ndarray | np.generic):
        x = x.tolist()
    if isinstance(x, dict):
        return {str(key): _plain(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return [_plain(value) for value in x]
    if isinstance(x, complex):
        return str(x)
    if isinstance(x, enum.Enum):
        return x.value
    return None if isinstance(x, float) and not math.isfinite(x) else x


def versions(*others: str) -> dict[str, str]:
    """Of this package, of those that decide its numbers, and of Python."""
    packages = {name: metadata.version(name) for name in ("jax", "jaxlib", "numpy", *others)}
    return {"quantumdyn": __version__, **packages, "python": platform.python_version()}


def require_values(tree: Any, function: str) -> None:
    if is_traced(tree):
        raise ValueError(f"`{function}` needs values. Call it outside `jit`, `vmap` and `grad`")


def positive_number(x: Any, name: str) -> float:
    value = as_numbers(x, name, real=True, ndim=0)
    if is_traced(value) or not 0 < value < np.inf:
        raise ValueError(f"`{name}` must be a positive, finite, concrete number, got {x!r}")
    return float(value)
