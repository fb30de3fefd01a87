"""Run the form that a solve takes on a GPU, and count how often it would wait for the host.

The host launches the kernels. So it must fetch the index of each branch, and the condition of a
loop of unknown length before each turn and after the last. A loop of known length needs neither.
"""

import contextlib
from unittest import mock

import jax
from jax import lax

from quantumdyn.engines.xla import primitive


@contextlib.contextmanager
def counting():
    """A scope that gives a list, which gains a name at each round trip of a plain solve on XLA."""
    trips = []
    while_loop, fori_loop, cond = lax.while_loop, lax.fori_loop, lax.cond

    def note(f):
        jax.debug.callback(lambda: trips.append(getattr(f, "__qualname__", "")))

    def counted_while(goes_on, body, start):
        return while_loop(lambda own: note(body) or goes_on(own), body, start)

    def counted_fori(lower, upper, body, start):
        if not any(isinstance(x, jax.core.Tracer) for x in (lower, upper)):
            return fori_loop(lower, upper, body, start)
        note(body)
        return fori_loop(lower, upper, lambda i, own: note(body) or body(i, own), start)

    def counted_cond(flag, if_true, *others):
        note(if_true)
        return cond(flag, if_true, *others)

    def as_lowered_for_a_gpu(*leaves, **parameters):
        return primitive._run(*leaves, **parameters, on_a_cpu=False)

    counters = {"while_loop": counted_while, "fori_loop": counted_fori, "cond": counted_cond}
    jax.clear_caches()
    try:
        with (
            mock.patch.multiple(lax, **counters),
            mock.patch.object(primitive.solve_p, "bind", as_lowered_for_a_gpu),
        ):
            yield trips
            jax.effects_barrier()
    finally:
        jax.clear_caches()
