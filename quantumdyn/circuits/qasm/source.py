"""From text to statements, within the limits. Nothing here needs the parser."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import QuantumDynError

MOST_CHARACTERS = 100_000_000
MOST_OPERATIONS = 5_000_000
MOST_IN_A_STATEMENT = 50_000
MOST_NESTING = 40
MOST_GATE_NESTING = 100
MOST_QUBITS = 10_000
MOST_BITS = 100_000
MOST_IN_A_ROW = 1000  # operators; the parser's recursion gives out sooner, but takes long to
MOST_TESTS = 1000  # for one condition, and for the conditions around one statement

# Appended to a name of version 2 that is a keyword of version 3.
RENAMED = "__of_version_2"

_STRING_OR_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*(?:.*?\*/|(.*))', re.DOTALL)
_MARK = re.compile(r'"[^"\n]*"|[;(){}\[\]]')
_PLAIN = re.compile(r'(?:[^;(){}\[\]"]++|\[[^;(){}\[\]"]*+\]|\([^;(){}\[\]"]*+\))*+;')
_SPACE, _ELSE = re.compile(r"\s*"), re.compile(r"\s*else\b")
_SET_FOLLOWS = re.compile(r"\bfor\s[^;{}]*\sin\s*$")
_PRAGMA = re.compile(r"#pragma\b.*|pragma[ \t][^;\n]*$", re.MULTILINE)
_CLOSING = {"(": ")", "[": "]", "{": "}"}


class QasmError(QuantumDynError, ValueError):
    """OpenQASM that cannot be read. `line` counts from 1, in `file` if that is not None."""

    def __init__(self, cause: str, line: int = 1, file: str | None = None) -> None:
        super().__init__(cause.replace(RENAMED, ""), line, file)
        self.line, self.file = line, file

    def __str__(self) -> str:
        return f"{self.file + ', ' if self.file else ''}line {self.line}: {self.args[0]}"


class Unreadable(ValueError):
    """The cause of a `QasmError`, from code that does not know the line."""


class Text(NamedTuple):
    """A stretch of a file with no comments, and the line where it starts."""

    text: str
    line: int
    file: str | None

    def error(self, cause: str, offset: int = 0) -> QasmError:
        return QasmError(cause, self.line + self.text.count("\n", 0, offset), self.file)

    def between(self, start: int, stop: int | None) -> "Text":
        return Text(self.text[start:stop], self.line + self.text.count("\n", 0, start), self.file)


def read_file(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MOST_CHARACTERS + 1)
    if len(data) > MOST_CHARACTERS:
        raise QasmError(f"the file is past the limit of {MOST_CHARACTERS:,} bytes", 1, str(path))
    return decoded(data)


def decoded(data: bytes) -> str:
    # A comment may be in any encoding. Elsewhere, a byte that is not UTF-8 is a syntax error.
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
    return data.decode(encoding, "replace")


def without_comments(text: str, file: str | None) -> Text:
    """With every line end as a newline, and every line where it was."""
    if len(text) > MOST_CHARACTERS:
        raise QasmError(f"the text is past the limit of {MOST_CHARACTERS:,} characters", 1, file)
    whole = Text(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), 1, file)

    def blank(match: re.Match[str]) -> str:
        if match[1] is not None:
            raise whole.error("this comment has no closing `*/`", match.start())
        return match[0] if match[0][0] == '"' else " " + "\n" * match[0].count("\n")

    bare = whole._replace(text=_STRING_OR_COMMENT.sub(blank, whole.text))
    if (place := bare.text.find("\x1b[")) >= 0:
        raise bare.error("the text holds a terminal's colour codes", place)
    if bare.text.count(";") > MOST_OPERATIONS:
        raise bare.error(f"the text is past the limit of {MOST_OPERATIONS:,} operations")
    return bare


def _end_of_statement(source: Text, start: int) -> int:
    """After the first `;` or `}` outside all brackets that no `else` follows."""
    text, opened, last_end = source.text, list[int](), start
    for mark in _MARK.finditer(text, start):
        symbol, place = mark[0], mark.start()
        if place - last_end > MOST_IN_A_STATEMENT:
            cause = f"this statement is past the limit of {MOST_IN_A_STATEMENT:,} characters"
            raise source.error(cause, last_end)
        last_end = place if symbol in ";{}" else last_end
        ends = symbol == ";"
        if symbol in _CLOSING:
            opened.append(place)
            if len(opened) > MOST_NESTING:
                raise source.error(f"brackets are nested past the limit of {MOST_NESTING}", place)
        elif symbol in ")]}":
            if not opened or _CLOSING[text[opened[-1]]] != symbol:
                raise source.error(f"this `{symbol}` closes nothing that is open", place)
            first = opened.pop()
            ends = symbol == "}" and not _SET_FOLLOWS.search(text[max(start, first - 200) : first])
        elif ends and opened and text[opened[-1]] != "{":
            break
        if ends and not opened and not _ELSE.match(text, place + 1):
            return place + 1
    if opened:
        raise source.error(f"this `{text[opened[-1]]}` is never closed", opened[-1])
    raise source.error(f"the statement {text[start : start + 40].strip()!r} has no `;`", start)


def statements(source: Text) -> Iterator[Text]:
    """The outermost ones, each with its blocks. A pragma ends with its line."""
    text, line, end, counted = source.text, source.line, 0, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        # Most statements have no block and no nested brackets, and one match finds their end.
        plain = _PRAGMA.match(text, start) or _PLAIN.match(text, start, start + MOST_IN_A_STATEMENT)
        is_whole = plain and not _ELSE.match(text, plain.end())
        end = plain.end() if plain and is_whole else _end_of_statement(source, start)
        line, counted = line + text.count("\n", counted, start), start
        yield Text(text[start:end], line, source.file)
