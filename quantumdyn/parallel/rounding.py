"""Refuse an axis whose values single precision cannot tell apart."""

import numpy as np

# Rounding may move a value by this share of the gap to its neighbour.
_SHARE_OF_A_GAP = 0.05
# Among more values than this in no order, as in a random sample, some are close by chance.
_FEW_VALUES = 32


def require_resolved(name: str, column: np.ndarray, *, zipped: bool, was_single: bool) -> None:
    """`was_single` says that the values were rounded before they were given."""
    entries = column.reshape(len(column), -1).astype(np.result_type(column, np.float64))
    if column.ndim > 1:
        # The amplitudes of a state need not differ from one entry to the next.
        entries = entries[:, (abs(entries) > 1 + 1e-6).any(0)]
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.sort(entries, axis=0)
        gaps, sizes = abs(np.diff(values, axis=0)), abs(values[1:])
        rounded = values.astype(np.complex64 if np.iscomplexobj(values) else np.float32)
        moves = abs(rounded - values)
        # Two ways to compute one value may differ in double precision's last digits.
        distinct = np.isfinite(gaps) & (gaps > 8 * np.spacing(sizes))
        blurred = distinct & (np.maximum(moves[1:], moves[:-1]) > _SHARE_OF_A_GAP * gaps)
        if was_single and gaps.size:
            # What rounding has left of an even scan is uneven steps of a few last digits.
            coarse = np.spacing(sizes.astype(np.float32)) / 2 > _SHARE_OF_A_GAP * gaps
            blurred = distinct & coarse.all(0) & (np.ptp(gaps, axis=0) > 0)
        in_order = any(np.array_equal(entries, x) for x in (values, values[::-1]))
    every_gap_counts = column.ndim == 1 and not zipped and (in_order or len(column) <= _FEW_VALUES)
    allowed = 0 if every_gap_counts else distinct.sum(0) // 2
    if (faulty := blurred & (blurred.sum(0) > allowed)).any():
        i, j = np.argwhere(faulty)[0]
        raise ValueError(
            f"single precision cannot resolve `axes[{name!r}]`: it keeps 7 digits, and the values "
            f"near {values[i, j]:.9g} are {gaps[i, j]:.2g} apart. Use "
            "`qd.set_precision('double')`, or sweep the offset from a centre, such as a detuning, "
            "and write the model in terms of that offset"
        )
