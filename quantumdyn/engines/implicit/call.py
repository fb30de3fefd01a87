"""What the native engine passes for an implicit step. `native/implicit_call.h` explains it."""

import ctypes
import enum
from ctypes import POINTER, c_double, c_int32, c_int64, c_void_p

# The coefficients of each polynomial.
POWERS = 12
# A look at a state returns the share of it down to which its elements matter, or -1 to stop. This
# is the share where all that matters is bright.
BRIGHT = 1.0
# Below this share, the rounding of a sum over a Krylov basis would show in a part of the state.
FAINT = 1e-9


class Operation(enum.IntEnum):
    OPEN = 0
    CLOSE = 1
    ADVANCE = 2
    REPLAY = 3
    TANGENT = 4
    ADJOINT = 5


class Call(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("operation", "session", "dimension", "levels", "matrices")),
        ("starts", POINTER(c_int64)),
        ("rows", POINTER(c_int32)),
        ("columns", POINTER(c_int32)),
        *((name, POINTER(c_double)) for name in ("values", "powers", "powers_of_change")),
        ("is_wanted", POINTER(ctypes.c_uint8)),
        ("is_constant", c_int64),
        *((name, c_double) for name in ("h", "horizon", "allowance")),
        *((name, c_double) for name in ("seconds_of_step", "seconds_so_far", "seconds_left")),
        *((name, POINTER(c_double)) for name in ("state", "other", "moments", "slopes")),
        ("look", ctypes.CFUNCTYPE(c_double, c_void_p, c_void_p)),
        ("context", c_void_p),
        *((name, c_double) for name in ("covered", "error", "seconds_lost")),
        ("steps", c_int64),
        ("message", ctypes.c_char * 256),
    )
