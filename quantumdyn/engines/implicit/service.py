"""The function that the native engine calls for its implicit steps, from any of its threads."""

import ctypes
import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from .call import Call, Operation

if TYPE_CHECKING:
    from .session import Session

_sessions: dict[int, "Session"] = {}
_numbers = itertools.count(1)


def _serve(pointer: "ctypes._Pointer[Call]") -> None:
    call = pointer.contents
    try:
        # A trial that overflows is simply rejected.
        with np.errstate(all="ignore"):
            _answer(call)
    except MemoryError:
        call.covered, call.seconds_lost = 0, math.inf
    except BaseException as error:  # It cannot pass through the engine, which raises its own.
        call.message = f"an implicit step failed with {error!r}".encode()[:255]


def _answer(call: Call) -> None:
    if call.operation == Operation.OPEN:
        from .session import Session  # It loads SciPy's solvers.

        call.session = next(_numbers)
        _sessions[call.session] = Session(call)
    elif call.operation == Operation.CLOSE:
        _sessions.pop(call.session, None)
    elif call.session in _sessions:
        _sessions[call.session].step(call)
    else:
        raise MemoryError  # as it did when it was opened


serve = ctypes.CFUNCTYPE(None, ctypes.POINTER(Call))(_serve)
