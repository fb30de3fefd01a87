"""Check a machine's fields with pydantic. An error names the field's whole path."""

import dataclasses
import difflib
import functools
import numbers
from typing import Annotated, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

_Checked = TypeVar("_Checked")
_LARGEST = 1e30


def _as_number(given: object) -> object:
    """Pydantic would take `true` and text for numbers, or else refuse NumPy's."""
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise ValueError("it must be a number")
    return int(given) if isinstance(given, numbers.Integral) else float(given)


_NUMBER = BeforeValidator(_as_number)
Positive = Annotated[float, Field(gt=0, lt=_LARGEST, allow_inf_nan=False), _NUMBER]
NotNegative = Annotated[float, Field(ge=0, lt=_LARGEST, allow_inf_nan=False), _NUMBER]
Fraction = Annotated[float, Field(ge=0, lt=1, allow_inf_nan=False), _NUMBER]
Count = Annotated[int, Field(ge=1, le=1_000_000), _NUMBER]


class Strict:
    """A dataclass in which an unknown field is an error."""

    __pydantic_config__ = ConfigDict(extra="forbid")


_adapter = functools.cache(TypeAdapter)


def checked(kind: type[_Checked], fields: object) -> _Checked:
    try:
        return _adapter(kind).validate_python(fields)  # type: ignore[arg-type]
    except ValidationError as error:
        raise ValueError(_message(error)) from None


def _message(failure: ValidationError) -> str:
    # A misspelt field is also a missing one, and the spelling is the better hint.
    error = min(failure.errors(), key=lambda own: own["type"] != "unexpected_keyword_argument")
    path = "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in error["loc"]).lstrip(".")
    kind, given, words = error["type"], error["input"], error["msg"].removeprefix("Value error, ")
    if kind == "missing":
        return f"`{path}` is missing"
    if kind == "unexpected_keyword_argument":
        known = [x.name for own in Strict.__subclasses__() for x in dataclasses.fields(own)]  # type: ignore[arg-type]
        close = difflib.get_close_matches(
            str(error["loc"][-1]), {*known, "preset"} - {error["loc"][-1]}, 1
        )
        return f"`{path}` is no known field here" + "".join(f". Did you mean `{x}`?" for x in close)
    if kind == "value_error" and words != "it must be a number":
        return f"in `{path}`, {words}" if path else words
    expected = {"dataclass_type": "an object with fields", "tuple_type": "a list"}.get(kind)
    words = f"it must be {expected}" if expected else words.replace("Input should", "it must")
    return f"`{path}` is {given!r:.60}, but {words}"
