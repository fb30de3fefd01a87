"""What a notebook shows of each kind of object."""

import jax
import numpy as np
import pytest
from IPython.lib.pretty import pretty

import quantumdyn as qd
from quantumdyn import control, methods, signals


@pytest.mark.parametrize(
    ("made", "shown"),
    [
        (lambda: signals.Gaussian(1.5, 5.0, 0.25), ["Gaussian(", "1.5", "sigma=0.25"]),
        (
            lambda: signals.Gaussian(1, 5, 2) * signals.Cosine(1, 3.5),
            ["Gaussian(", "Cosine(", "3.5"],
        ),
        (lambda: signals.Piecewise(np.arange(501), np.ones(500)), ["Piecewise(", "500"]),
        (lambda: signals.Function(lambda t, a: a * t, 2.5), ["Function(", "2.5"]),
        (lambda: methods.Magnus4(dt=0.1), ["Magnus4(dt=0.1)"]),
        (lambda: control.Pulse(control.Slices(np.ones(9)), 20.0), ["Slices(", "20", "slices=9"]),
        (lambda: control.FreeDuration(2, 1, 3), ["FreeDuration(2, 1, 3)"]),
        (lambda: qd.embed(qd.sigmax(), 0, (2, 3)), ["dims=(2, 3)", "hermitian=True"]),
        (lambda: qd.sesolve(qd.sigmax(), [1, 0], [0, 1]), ["OK", "error", "Exponential"]),
    ],
)
def test_a_repr_is_short_and_names_what_matters(made, shown):
    text = repr(made())
    assert all(part in text for part in shown) and len(text) < 200, text


def test_a_small_operator_shows_its_matrix():
    assert "[ 0. -1.]" in pretty(qd.sigmaz()) and "\n" not in pretty(qd.number(50))


def test_traced_objects_can_be_printed():
    texts = []

    def show(x):
        pulse = control.Pulse(control.Slices(x * np.ones(3)), control.FreeDuration(2, 1, 3))
        H = signals.Gaussian(x, 0, 1) * qd.sigmax()
        texts.extend(map(pretty, (pulse, H, x * qd.sigmaz(), qd.sesolve(H, [1, 0], [0, 1]))))

    jax.eval_shape(show, 1.0)
    assert [text.split("(")[0] for text in texts] == ["Pulse", "TimeOperator", "Operator", "Result"]
