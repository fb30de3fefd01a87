"""Statements through the reference parser.

That parser takes milliseconds for a statement. So a statement's numbers are first replaced by their
places in a list, and statements that differ only in numbers are parsed once.
"""

import contextlib
import functools
import io
import re
from typing import Any, NamedTuple

import openqasm3
from openqasm3 import ast

from .source import MOST_NESTING, RENAMED, QasmError, Text

_DIGITS = r"[0-9](?:_?[0-9])*"
_NUMBER = re.compile(
    rf'(?<![\w$".])(0[xXbBoO][0-9a-fA-F_]+|(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})'
    rf"(?:[eE][+-]?{_DIGITS})?)"
)
_NEW_KEYWORDS = re.compile(
    r"\b(?:defcalgrammar|def|cal|defcal|extern|box|let|break|continue|else|end|return|for|while|in"
    r"|switch|case|default|nop|input|output|const|readonly|mutable|qubit|bool|bit|int|uint|float"
    r"|angle|complex|array|void|duration|stretch|gphase|inv|pow|ctrl|negctrl|durationof|delay|im"
    r"|true|false|pragma|sizeof)\b"
)
# In the cache, a statement's own text would be kept with it.
_LONGEST_CACHED = 2000


class Parsed(NamedTuple):
    """A part of the statement `source`. An integer literal in it is a place in `numbers`."""

    node: Any
    source: Text
    numbers: list[str]

    def at(self, node: Any) -> "Parsed":
        return Parsed(node, self.source, self.numbers)

    def error(self, cause: str) -> QasmError:
        span = getattr(self.node, "span", None)
        line = self.source.line + (span.start_line - 1 if span else 0)
        return QasmError(cause, line, self.source.file)


def as_version_3(text: str) -> str:
    return _NEW_KEYWORDS.sub(rf"\g<0>{RENAMED}", text).replace("^", "**")


@functools.lru_cache(maxsize=4096)
def _tree(around_numbers: tuple[str, ...], version: int) -> list[ast.Statement | ast.Pragma]:
    places = [f"{place} " for place in range(1, len(around_numbers))]
    text = "".join(a + b for a, b in zip(around_numbers, [*places, ""], strict=True))
    # The lexer prints its complaints as well as raising them.
    with contextlib.redirect_stderr(io.StringIO()):
        return openqasm3.parse(as_version_3(text) if version == 2 else text).statements


def _syntax_error(error: Exception, source: Text, numbers: list[str]) -> QasmError:
    reasons = getattr(error.__cause__, "args", None) or [None]
    if (token := getattr(reasons[0], "offendingToken", None)) is not None:
        line, word = token.line, token.text[:40]
        word = numbers[int(word) - 1] if word.isdecimal() and int(word) <= len(numbers) else word
        cause = f"syntax error at `{word}`"
        if line > 1 and source.text.split("\n")[:line][-1].lstrip().startswith(word):
            cause += ". Is a `;` missing before it?"
    else:
        found = re.match(r"L(\d+):(?:C\d+:)? (.*)", str(error), re.DOTALL)
        line, cause = (int(found[1]), found[2][:100]) if found else (1, "")
        cause = f"syntax error: {cause}" if cause else "syntax error"
    return QasmError(cause, source.line + line - 1, source.file)


def parsed(source: Text, version: int) -> list[Parsed]:
    parts = _NUMBER.split(source.text)
    parse = _tree if len(source.text) < _LONGEST_CACHED else _tree.__wrapped__
    try:
        nodes = parse(tuple(parts[::2]), version)
    except RecursionError:
        cause = f"an expression or a chain of conditions nests too deeply, as past {MOST_NESTING}"
        raise source.error(cause) from None
    except Exception as error:
        # It has an error class of its own, but lets others out too.
        raise _syntax_error(error, source, parts[1::2]) from None
    return [Parsed(node, source, parts[1::2]) for node in nodes]
