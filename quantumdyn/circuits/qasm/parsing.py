"""Statements through the reference parser.

That parser takes milliseconds for a statement. So a statement's numbers are first replaced by their
places in a list, and statements that differ only in numbers are parsed once.
"""

import contextlib
import functools
import io
import re
from typing import Generic, NamedTuple, TypeVar

import openqasm3
from openqasm3 import ast

from .source import MOST_IN_A_ROW, MOST_NESTING, RENAMED, QasmError, Text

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
# A `+` or a `pow` at the start of an operand. The reference grammar has neither.
_BEFORE_AN_OPERAND = r"(?<=[-+*/%(\[,:=<>&|^~!{])"
_UNARY_PLUS = re.compile(rf"{_BEFORE_AN_OPERAND}(\s*)\+")
_POWER = re.compile(rf"{_BEFORE_AN_OPERAND}(?<!{{)(\s*)pow\b")
_ALIAS = re.compile(r"(\blet\b[^;]*)")
_ASSIGNMENT = re.compile(r"(?<![=!<>])=(?!=)")
_LABEL = re.compile(r"\b(case\s[\w\s,]*|default\s*):(\s*)(case\b|\{)")
_BRACE = re.compile(r"(:\s*)?\{|\}(\s*break\s*;)?")
_OPERATOR_OR_BRACKET = re.compile(r"(?<![\d.][eE])[-+]|\*\*|&&|\|\||[*/%&|^~!,;(){}\[\]]")
# In the cache, a statement's own text would be kept with it.
_LONGEST_CACHED = 2000


Node = TypeVar("Node", covariant=True)
Other = TypeVar("Other")


class Parsed(NamedTuple, Generic[Node]):
    """A part of the statement `source`. A numeric literal in it is a place in `numbers`."""

    node: Node
    source: Text
    numbers: list[str]

    def at(self, node: Other) -> "Parsed[Other]":
        return Parsed(node, self.source, self.numbers)

    def error(self, cause: str) -> QasmError:
        span = getattr(self.node, "span", None)
        line = self.source.line + (span.start_line - 1 if span else 0)
        return QasmError(cause, line, self.source.file)


def _from_version_2(text: str) -> str:
    text = _NEW_KEYWORDS.sub(rf"\g<0>{RENAMED}", text)
    # In an angle `^` is a power. In pytket's assignments to bits it is xor, as in version 3.
    return text if _ASSIGNMENT.search(text) else text.replace("^", "**")


def _without_labels(text: str) -> str:
    """A `switch` from Qiskit's older form, `case 0: case 1: { ... } break;`."""
    is_a_case: list[bool] = []

    def brace(match: re.Match[str]) -> str:
        if match[0].endswith("{"):
            is_a_case.append(match[1] is not None)
            return match[0].removeprefix(":")
        ends_a_case = bool(is_a_case) and is_a_case.pop()
        return "}" + "\n" * match[0].count("\n") if ends_a_case else match[0]

    return re.sub(r":(\s*)case\b", r",\1", _BRACE.sub(brace, text))


def _in_the_reference_grammar(text: str, version: int) -> str:
    if version == 2:
        text = _from_version_2(text)
    elif _LABEL.search(text):
        text = _without_labels(text)
    # In an alias, and only there, `++` joins registers.
    parts = _ALIAS.split(text)
    parts[::2] = [_UNARY_PLUS.sub(r"\1", part) for part in parts[::2]]
    return _POWER.sub(r"\1power", "".join(parts))


@functools.lru_cache(maxsize=4096)
def _tree(around_numbers: tuple[str, ...], version: int) -> list[ast.Statement | ast.Pragma]:
    places = [f"{place} " for place in range(1, len(around_numbers))]
    text = "".join(a + b for a, b in zip(around_numbers, [*places, ""], strict=True))
    # The lexer prints its complaints as well as raising them.
    with contextlib.redirect_stderr(io.StringIO()):
        return openqasm3.parse(_in_the_reference_grammar(text, version)).statements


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


def _require_short_rows(source: Text) -> None:
    """Count the operators between two commas, at each depth of brackets."""
    counts = [0]
    for mark in _OPERATOR_OR_BRACKET.finditer(source.text):
        if mark[0] in "([{":
            counts.append(0)
        elif mark[0] in ")]}":
            counts = counts[:-1] or [0]
        else:
            counts[-1] = 0 if mark[0] in ",;" else counts[-1] + 1
            if counts[-1] > MOST_IN_A_ROW:
                cause = "an expression nests too deeply, with more than some hundreds of operators"
                raise source.error(f"{cause} in a row", mark.start())


def parsed(source: Text, version: int) -> list[Parsed[ast.QASMNode]]:
    """The trees of a statement, which are those of version 3 in both versions."""
    is_long = len(source.text) >= _LONGEST_CACHED
    if is_long:
        _require_short_rows(source)
    parts, parse = _NUMBER.split(source.text), _tree.__wrapped__ if is_long else _tree
    try:
        nodes = parse(tuple(parts[::2]), version)
    except RecursionError:
        cause = f"an expression or a chain of conditions nests too deeply, as past {MOST_NESTING}"
        raise source.error(cause) from None
    except Exception as error:
        # It has an error class of its own, but lets others out too.
        raise _syntax_error(error, source, parts[1::2]) from None
    return [Parsed(node, source, parts[1::2]) for node in nodes]
