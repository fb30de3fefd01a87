"""Dataclasses from JSON's types, by their annotations. An error names the field's whole path."""

import dataclasses
import difflib
import numbers
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple


class Range(NamedTuple):
    words: str
    holds: Callable[[float], bool]


_LARGEST = 1e30
POSITIVE = Range("a positive number", lambda x: 1 / _LARGEST < x < _LARGEST)
NOT_NEGATIVE = Range("a number of at least 0", lambda x: 0 <= x < _LARGEST)
FRACTION = Range("a number from 0 to less than 1", lambda x: 0 <= x < 1)
_COUNT = Range("a whole number from 1 to a million", lambda x: 1 <= x <= 1e6 and x % 1 == 0)

# For a class, the fields that each value of its `preset` stands for.
Presets = Mapping[type, Mapping[str, Mapping[str, Any]]]


def _wrong(path: str, expected: str, given: Any) -> ValueError:
    return ValueError(f"`{path}` must be {expected}, got {given!r:.60}")


def _number(given: Any, path: str, allowed: Range) -> Any:
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise _wrong(path, allowed.words, given)
    if not allowed.holds(given):  # type: ignore[arg-type]
        raise _wrong(path, allowed.words, given)
    return given


def built(kind: Any, given: Any, path: str, presets: Presets) -> Any:
    """`given` as a value of that type. A plain `float` must be positive."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if given is None else built(arguments[0], given, path, presets)
    if kind is int:
        return int(_number(given, path, _COUNT))
    if kind is float or origin is Annotated:
        return float(_number(given, path, arguments[1] if arguments else POSITIVE))
    if kind is str or origin is Literal:
        if not isinstance(given, str) or (arguments and given not in arguments):
            raise _wrong(path, f"one of {list(arguments)}" if arguments else "text", given)
        return given
    if origin is tuple:
        is_open = arguments[-1] is ...
        if not isinstance(given, list | tuple) or not (is_open or len(given) == len(arguments)):
            raise _wrong(path, "a list" if is_open else f"a list of {len(arguments)}", given)
        return tuple(built(arguments[0], x, f"{path}[{i}]", presets) for i, x in enumerate(given))
    if not isinstance(given, Mapping):
        raise _wrong(path, "an object with fields", given)
    if origin is dict:
        return {
            built(arguments[0], name, f"a name in {path}", presets): built(
                arguments[1], x, f"{path}.{name}", presets
            )
            for name, x in given.items()
        }
    return _instance(kind, dict(given), path, presets)


def _instance(kind: type, given: dict[str, Any], path: str, presets: Presets) -> Any:
    prefix, hints = path and f"{path}.", typing.get_type_hints(kind, include_extras=True)
    if kind in presets and "preset" in given:
        name, known = given.pop("preset"), presets[kind]
        if not isinstance(name, str) or name not in known:
            raise _wrong(f"{prefix}preset", f"one of {list(known)}", name)
        given = {**known[name], **given}
    for name in given.keys() - hints.keys():
        close = difflib.get_close_matches(str(name), hints, 1)
        hint = f"Did you mean `{close[0]}`?" if close else f"There are: {', '.join(hints)}"
        raise ValueError(f"`{prefix}{name}` is no known field. {hint}")
    for field in dataclasses.fields(kind):
        is_needed = field.default is field.default_factory is dataclasses.MISSING
        if is_needed and field.name not in given:
            raise ValueError(f"`{prefix}{field.name}` is missing")
    values = {name: built(hints[name], x, prefix + name, presets) for name, x in given.items()}
    try:
        return kind(**values)
    except ValueError as error:
        raise ValueError(f"in `{path}`, {error}" if path else str(error)) from None
