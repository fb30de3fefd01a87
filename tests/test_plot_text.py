"""Users' names appear in pictures and reports as they were written."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure

import quantumdyn as qd

ODD = ["_n", "$x_$", r"$\nosuch$", "$5 or $6", "_$a^$", "<b>&"]


def new_axes(**options):
    return Figure(figsize=(2, 2), dpi=40).add_subplot(**options)


def saved_legend(ax):
    ax.figure.savefig(io.BytesIO(), format="png")
    return [] if ax.get_legend() is None else ax.get_legend().get_texts()


@pytest.fixture(scope="module")
def result():
    observables = dict.fromkeys([*ODD, r"$\sigma_z$"], qd.sigmaz())
    return qd.sesolve(qd.sigmax(), [1, 0], [0, 1], observables=observables)


def test_every_observable_is_in_the_legend_and_formulas_stay_formulas(result):
    ax = qd.plot.expect(result, ax=new_axes())
    entries = {text.get_text(): text.get_parse_math() for text in saved_legend(ax)}
    assert set(entries) == set(result.expect)
    assert entries[r"$\sigma_z$"] and not entries["$x_$"] and not entries["$5 or $6"]
    ax.legend()  # the user's own
    assert len(saved_legend(ax)) == len(entries)


@pytest.mark.parametrize("name", ["_n", "$x_$"])
def test_labels_of_other_pictures(result, name):
    signal, times = qd.signals.Cosine(1.0, 1.0), np.linspace(0, 1, 5)
    sphere = new_axes(projection="3d")
    for ax in (
        qd.plot.pulse(signal, times, labels=name, ax=new_axes()),
        qd.plot.pulse_spectrum(signal, times, labels=name, ax=new_axes()),
        qd.plot.populations(result, [0], label=name, ax=new_axes()),
        qd.plot.bloch(result, poles=(name, name), label=name, ax=sphere),
    ):
        assert [text.get_text() for text in saved_legend(ax)] == [name]


def test_axis_labels_titles_and_colour_bars():
    names = ["$x_$", "$y^$", "a$", "b$"]
    swept = qd.sweep(lambda **p: {"v$_$": sum(p.values())}, {name: [1.0, 2] for name in names})
    ax = qd.plot.sweep(swept, at={"a$": 1, "b$": 2}, ax=new_axes())
    saved_legend(ax)
    shown = ax.get_xlabel(), ax.get_ylabel(), ax.get_title(), ax.figure.axes[1].get_ylabel()
    assert shown == (r"\$x_\$", r"\$y^\$", r"a\$ = 1, b\$ = 2", r"v\$_\$")
    curve = qd.plot.sweep(swept, at=dict.fromkeys(names[1:], 1), label="$_$", ax=new_axes())
    assert not saved_legend(curve) and curve.get_ylabel() == r"\$_\$"


def test_a_report_shows_names_as_text(tmp_path):
    summary = qd.Job(lambda **p: np.inf * p["<i>$x_$"], {"<i>$x_$": [1.0]}).run(tmp_path / "out")
    page = summary._repr_html_()
    assert "<i>" not in page and "&lt;i&gt;$x_$" in page and "mathjax_ignore" in page
