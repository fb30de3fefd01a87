"""What to tell a user about a point that is not ok, when only its status code is at hand."""

from ..errors import Status

_ALONE = "Call the function at that point alone"

# A single solve knows which of its causes applies. A code in a sweep does not, so all are named.
_CURES = {
    Status.INACCURATE: (
        "For the error, use double precision or a larger `tol`. Otherwise make the grid longer or "
        f"finer, or its absorber wider. {_ALONE} to learn which"
    ),
    Status.BOND_LIMIT: "Raise that, or `tol`",
    Status.TRUNCATED: f"{_ALONE} to learn which oscillator, and how many levels it needs",
}
_OVERFLOW = (
    "Or else arithmetic on an integer axis overflowed: give the axis as floats, or multiply it by "
    "a float first, as in `1.0 * n`"
)


def cause_and_cure(status: Status, has_an_integer_axis: bool) -> str:
    if status == Status.NOT_FINITE and has_an_integer_axis:
        return f"{status.message}. {_OVERFLOW}"
    return f"{status.message}. {_CURES[status]}" if status in _CURES else status.message
