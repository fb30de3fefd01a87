"""What each picture draws, read back from its axes."""

import dataclasses

import jax
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import quantumdyn as qd
from quantumdyn import grid as g
from quantumdyn import plot
from quantumdyn.control import Pulse, Slices
from quantumdyn.performance import Machine, Sizes, predict

matplotlib.use("Agg")
TIMES = np.linspace(0, 2, 9)
X, Y = np.array([0.0, 1.0, 2.0]), np.array([10.0, 20.0])


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def ax():
    return pyplot.figure().add_subplot()


def curves(ax):
    return {line.get_label(): np.asarray(line.get_ydata()) for line in ax.lines}


def labels(ax):
    return ax.get_xlabel(), ax.get_ylabel()


def entries(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def mesh(ax):
    """The middles of the cells across and up, and the values with the vertical axis first."""
    corners = ax.collections[0].get_coordinates()
    x, y = corners[0, :, 0], corners[:, 0, 1]
    return (x[1:] + x[:-1]) / 2, (y[1:] + y[:-1]) / 2, ax.collections[0].get_array()


def ket(text):
    return rf"$|{text}\rangle$"


def turned(start=(1, 0)):
    seen = {"z": qd.sigmaz(), "lower": qd.sigmam()}
    return qd.sesolve(qd.sigmax() / 2, np.array(start), TIMES, observables=seen)


@pytest.fixture(scope="module")
def rabi():
    return turned()


@pytest.fixture(scope="module")
def columns():
    return turned(np.eye(2))


@pytest.fixture(scope="module")
def jumps():
    seen, key = {"n": qd.number(2)}, jax.random.key(0)
    options = {"key": key, "ntraj": 16, "observables": seen, "save_states": True}
    return qd.mcsolve(0 * qd.sigmaz(), qd.basis(2, 1), TIMES, [qd.destroy(2)], **options)


@pytest.fixture(scope="module")
def table():
    return qd.sweep(lambda x, y: x + y, {"x": X, "y": Y})


def test_a_sweep_is_a_map_with_its_first_axis_across(table, ax):
    assert plot.sweep(table, label="sum", cmap="gray", ax=ax) is ax
    for found, expected in zip(mesh(ax), (X, Y, X + Y[:, None]), strict=True):
        assert_allclose(found, expected)
    drawn = ax.collections[0]
    assert labels(ax) == ("x", "y") and ax.get_legend() is None
    assert drawn.colorbar.ax.get_ylabel() == "sum" and drawn.get_cmap().name == "gray"


def test_a_cut_takes_the_nearest_point_and_can_be_named_in_a_legend(table):
    ax = plot.sweep(table, at={"y": 18}, label="sum")
    assert_allclose(ax.lines[0].get_data(), [X, X + 20])
    assert labels(ax) == ("x", "sum") and ax.get_title() == "y = 20"
    assert ax.get_legend_handles_labels()[1] == ["sum"]


def test_an_array_of_both_signs_is_white_at_zero(table):
    ax = plot.sweep(table, table.values - 12)
    assert_allclose(mesh(ax)[2], table.values.T - 12)
    assert ax.collections[0].get_clim() == (-10, 10)
    assert plot.sweep(table, table.values - 12, vmin=-1).collections[0].get_clim() == (-1, 10)


def test_axes_are_sorted_and_geometric_ones_logarithmic():
    ax = plot.sweep(qd.sweep(lambda x, y: x + y, {"x": [100.0, 1.0, 10.0], "y": Y}))
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "linear")
    assert_allclose(mesh(ax)[2], [[11, 20, 110], [21, 30, 120]])
    assert_allclose(ax.collections[0].get_coordinates()[0, :, 0], 10 ** np.arange(-0.5, 3))


def test_axes_of_one_point():
    ax = plot.sweep(qd.sweep(lambda x, y: x + y, {"x": X, "y": [5.0]}))
    assert_allclose(ax.lines[0].get_data(), [X, X + 5])
    assert ax.get_title() == "y = 5"
    assert mesh(plot.sweep(qd.sweep(lambda x, y: x + y, {"x": [1.0], "y": [5.0]}))) == (1, 5, 6)


def test_failed_and_inaccurate_points_are_shown_as_such(table):
    status = np.zeros((3, 2), int)
    status[2, 0], status[0, 1] = qd.Status.STEP_LIMIT, qd.Status.INACCURATE
    ax = plot.sweep(dataclasses.replace(table, status=status))
    assert np.argwhere(mesh(ax)[2].mask).tolist() == [[0, 2]]
    assert ax.lines[0].get_xydata().tolist() == [[0, 20]]
    assert entries(ax) == ["inaccurate", "failed"]


def test_save_times_are_an_axis_of_a_sweep():
    def solve(rabi):
        return qd.sesolve(rabi * qd.sigmax() / 2, [1, 0], TIMES, observables={"z": qd.sigmaz()})

    swept = qd.sweep(solve, {"rabi": X})
    for value in (None, "z", swept.values.expect["z"]):
        ax = plot.sweep(swept, value)
        assert labels(ax) == ("rabi", "time")
        assert_allclose(mesh(ax)[2], np.cos(np.outer(TIMES, X)), atol=1e-8)


@pytest.mark.medium
def test_a_swept_spectrum_is_drawn_against_frequency_and_a_correlation_against_delay():
    a, omegas = qd.destroy(2), np.linspace(-1, 3, 5)
    jumps = [a, a.dag()]  # a half-filled qubit, whose coherence decays at the rate 1

    swept = qd.sweep(lambda x: qd.spectrum(x * qd.number(2), omegas, jumps, a), {"x": X})
    for value in (None, "values", swept.values.values):
        ax = plot.sweep(swept, value)
        assert labels(ax) == ("x", "omega")
        assert_allclose(mesh(ax)[1], omegas)
        assert_allclose(mesh(ax)[2], 1 / (1 + (omegas[:, None] - X) ** 2), atol=1e-8)

    def correlation(x):
        return qd.correlation(x * qd.number(2), None, TIMES, jumps, a.dag(), a)

    swept = qd.sweep(correlation, {"x": X})
    ax = plot.sweep(swept, abs(swept.values.values), at={"x": 1})
    assert ax.get_xlabel() == "delay"
    assert_allclose(ax.lines[0].get_data(), [TIMES, np.exp(-TIMES) / 2], atol=1e-8)


@pytest.mark.medium
def test_frequencies_that_follow_a_line_are_drawn_where_the_picture_has_one_set_of_them():
    a, offsets = qd.destroy(2), np.linspace(-2, 2, 5)

    def line(x, rate):
        return qd.spectrum(x * qd.number(2), x + offsets, [a, a.dag()], a, rates=[rate, rate])

    swept = qd.sweep(line, {"x": X, "rate": Y})
    ax = plot.sweep(swept, at={"x": 2})
    assert labels(ax) == ("rate", "omega")
    assert_allclose(mesh(ax)[1], 2 + offsets)
    assert_allclose(mesh(ax)[2], Y / (Y**2 + offsets[:, None] ** 2), atol=1e-8)
    ax = plot.sweep(swept, at={"rate": 10})
    assert labels(ax) == ("x", "values_axis0")
    assert_allclose(mesh(ax)[1], np.arange(5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value": "other"}, "`value` must be one of"),
        ({"value": np.zeros((2, 3))}, "must begin with the sweep's"),
        ({"value": np.full((3, 2), 1j)}, "is complex"),
        ({"value": np.zeros((3, 2, 4))}, "Fix others with `at`"),
        ({"at": {"z": 0}}, "`at` must name axes"),
        ({"at": {"x": 0, "y": 0}}, "one or two axes"),
        ({"ax": np.empty(2)}, "`ax` must be one matplotlib `Axes`"),
    ],
)
def test_bad_pictures_of_a_sweep(table, options, message):
    with pytest.raises(ValueError, match=message):
        plot.sweep(table, **options)
    assert not pyplot.get_fignums()


def test_populations(rabi, columns, ax):
    assert plot.populations(rabi, ax=ax) is ax
    assert labels(ax) == ("time", "population") and entries(ax) == [ket(0), ket(1)]
    assert_allclose(ax.lines[1].get_data(), [TIMES, np.sin(TIMES / 2) ** 2], atol=1e-8)
    (found,) = curves(plot.populations(columns, [1], column=1)).values()
    assert_allclose(found, np.cos(TIMES / 2) ** 2, atol=1e-8)


def test_populations_of_a_composite_density_matrix_leave_out_empty_levels():
    dims = (2, 3)
    lower = qd.embed(qd.destroy(2), 0, dims)
    result = qd.mesolve(0 * qd.eye(dims), qd.basis(dims, (1, 2)), TIMES, [lower])
    assert entries(plot.populations(result)) == [ket("0,2"), ket("1,2")]
    for level in [(1, 2), 5]:
        found = curves(plot.populations(result, [level]))[ket("1,2")]
        assert_allclose(found, np.exp(-TIMES), atol=1e-8)


def test_expect_splits_complex_values_and_columns(rabi, columns, ax):
    assert plot.expect(rabi, ax=ax) is ax
    found = curves(ax)
    assert set(found) == {"z", "Re lower", "Im lower"}
    assert_allclose([found["z"], found["Im lower"]], [np.cos(TIMES), np.sin(TIMES) / 2], atol=1e-8)
    assert_allclose(curves(plot.expect(columns, "z"))["z[1]"], -np.cos(TIMES), atol=1e-8)


def test_many_values_of_an_observable_are_a_map():
    angles = np.linspace(0, np.pi, 11)
    ax = plot.expect(turned([np.cos(angles / 2), np.sin(angles / 2)]), "z")
    assert labels(ax) == ("time", "index")
    assert_allclose(mesh(ax)[2], np.outer(np.cos(angles), np.cos(TIMES)), atol=1e-8)


def test_trajectories_are_averaged_with_a_band(jumps):
    mean, spread = np.asarray(jumps.expect["n"]), np.asarray(jumps.stderr["n"])
    assert_allclose(curves(plot.populations(jumps))[ket(1)], mean, atol=1e-8)
    assert_allclose(plot.bloch(jumps).lines[-2].get_data_3d()[2], 1 - 2 * mean, atol=1e-8)
    band = plot.expect(jumps).collections[0].get_paths()[0].vertices
    middle = band[band[:, 0] == TIMES[4], 1]
    assert spread[4] > 0
    assert_allclose(np.sort(middle), mean[4] + np.array([-1, 1]) * spread[4])


def test_bad_pictures_of_a_result(rabi, columns, ax):
    batch = jax.tree.map(lambda x: np.stack([x, x]), rabi)
    for draw, message in [
        (lambda: plot.populations(rabi, [2]), "`levels` must be levels"),
        (lambda: plot.populations(rabi, column=0), "this has one state"),
        (lambda: plot.populations(columns), "`column` must pick one of the 2"),
        (lambda: plot.populations(columns, column=2), "`column` must pick one of the 2"),
        (lambda: plot.populations(batch), "is a batch of shape"),
        (lambda: plot.populations(dataclasses.replace(rabi, states=None)), "save_states=True"),
        (lambda: plot.expect(rabi, "x"), "`names` must be among"),
        (lambda: plot.bloch(rabi, (0, 0)), "`levels` must be two"),
        (lambda: plot.bloch(rabi, (0, 2)), "`levels` must be two"),
        (lambda: plot.bloch(rabi, poles="ge"), "`poles` must be two"),
        (lambda: plot.bloch(rabi, ax=ax), "projection='3d'"),
        (lambda: jax.jit(plot.populations)(rabi), "qd.plot"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw()


@pytest.mark.parametrize(
    "name",
    sorted(
        set(plot.__all__)
        - {"animate", "bloch", "density", "fock", "hinton", "process", "qfunc", "wigner"}
    ),
)
def test_the_wrong_kind_of_thing_is_named(name):
    with pytest.raises(ValueError, match=r"must be .*, got list"):
        getattr(plot, name)([1.0, 2.0])


def test_a_bloch_path_turns_the_right_way(rabi):
    ax = pyplot.figure().add_subplot(projection="3d")
    assert plot.bloch(rabi, poles=("g", "e"), label="path", lw=3, ax=ax) is ax
    path = ax.lines[-2]
    assert_allclose(path.get_data_3d(), [0 * TIMES, -np.sin(TIMES), np.cos(TIMES)], atol=1e-8)
    assert path.get_linewidth() == 3 and entries(ax) == ["path"]
    plot.bloch(rabi, ax=ax)
    heights = {text.get_text(): text.get_position_3d()[2] for text in ax.texts}
    assert len(ax.texts) == 4 and heights["g"] > 1 > -1 > heights["e"]


def test_leakage_shortens_a_bloch_vector():
    psi = np.array([1j, 2**0.5, 1]) / 2
    for state in (psi, np.outer(psi, psi.conj())):
        ax = plot.bloch(state, (2, 0))
        assert_allclose(np.ravel(ax.lines[-1].get_data_3d()), [0, 0.5, 0], atol=1e-12)
        assert [text.get_text() for text in ax.texts[2:]] == [ket(2), ket(0)]


def test_a_wigner_function_has_position_across(ax):
    state, p = qd.coherent(20, (1 - 0.5j) / 2**0.5), np.linspace(-2, 2, 5)
    assert plot.wigner(state, X, p, ax=ax) is ax and labels(ax) == ("x", "p")
    expected = np.exp(-((X - 1) ** 2) - (p[:, None] + 0.5) ** 2) / np.pi
    assert_allclose(mesh(ax)[2], expected, atol=1e-9)
    assert_allclose(ax.collections[0].get_clim(), [-expected.max(), expected.max()])
    x, p, values = mesh(plot.wigner(state))
    assert_allclose(values.sum() * (x[1] - x[0]) * (p[1] - p[0]), 1, atol=1e-3)


def test_a_pulse_is_drawn_in_steps(ax):
    values = np.array([[1.0, 0.0], [2.0, -1.0]])
    assert plot.pulse(Pulse(Slices(values), 4.0), labels=["I", "Q"], ax=ax) is ax
    assert_allclose(ax.lines[1].get_data(), [[0, 2, 4], [0, -1, -1]])
    assert ax.lines[1].get_drawstyle() == "steps-post" and entries(ax) == ["I", "Q"]
    halved = Pulse(Slices(values[:, :1]), 4.0, response=lambda commands, dt: commands / 2)
    ax = plot.pulse(halved)
    assert_allclose([line.get_ydata() for line in ax.lines], [[0.5, 1, 1], [1, 2, 2]])
    assert entries(ax) == ["commanded"]


def test_a_complex_signal_gives_two_curves():
    found = curves(plot.pulse(qd.signals.Phasor(1.0, 3.0), TIMES))
    assert_allclose(found["real"] + 1j * found["imaginary"], np.exp(3j * TIMES))


def test_spectra_match_closed_forms(ax):
    omegas = np.linspace(0.1, 9, 20)
    assert plot.pulse_spectrum(Pulse(Slices(np.ones((4, 1))), 2.0), omegas=omegas, ax=ax) is ax
    assert_allclose(ax.lines[0].get_data(), [omegas, (2 * np.sin(omegas) / omegas) ** 2])
    assert ax.get_yscale() == "log" and labels(ax) == ("angular frequency", "spectral power")
    signal = qd.signals.Gaussian(1.0, 0.0, 1.0) * qd.signals.Phasor(1.0, -2.0)
    omegas, power = plot.pulse_spectrum(signal, np.linspace(-8, 8, 81)).lines[0].get_data()
    assert_allclose(power, 2 * np.pi * np.exp(-((omegas + 2) ** 2)), atol=1e-10)
    assert_allclose(omegas[[0, -1]], [-5 * np.pi, 5 * np.pi])


@pytest.mark.parametrize("draw", [plot.pulse, plot.pulse_spectrum])
def test_bad_pictures_of_a_pulse(draw):
    pulse = Pulse(Slices(np.ones((4, 1))), 2.0)
    for arguments in [(qd.signals.Constant(1.0),), (pulse, TIMES)]:
        with pytest.raises(ValueError, match="a signal needs `times`"):
            draw(*arguments)
    with pytest.raises(ValueError, match="`labels` must name each of the 1"):
        draw(pulse, labels=["I", "Q"])


def normal(x, mean, variance):
    return np.exp(-((x - mean) ** 2) / (2 * variance)) / np.sqrt(2 * np.pi * variance)


@pytest.fixture(scope="module")
def flight():
    plane = g.Grid(x=(-12, 16, 56), y=(-12, 12, 32))
    psi = g.gaussian(plane, sigma=[1, 1.5], momentum=[1, 0])
    return plane, qd.sesolve(g.kinetic(plane, 1.0), psi, [0, 1, 2])


@pytest.mark.medium
def test_densities(flight, ax):
    plane, result = flight
    assert plot.density(plane, result.states[0], ax=ax) is ax and labels(ax) == ("x", "y")
    x, y, values = mesh(ax)
    assert_allclose(values, np.outer(normal(y, 0, 2.25), normal(x, 0, 1)), atol=1e-7)

    ax = plot.density(plane, result, "x")
    t, x, values = mesh(ax)
    assert labels(ax) == ("time", "x")
    assert_allclose(values, normal(x[:, None], t, 1 + t**2 / 4), atol=1e-7)

    ax = plot.density(plane, result.final, "x", momentum=True)
    k, values = ax.lines[0].get_data()
    assert labels(ax) == ("momentum along x", "probability density") and (np.diff(k) > 0).all()
    assert_allclose(values, normal(k, 1, 0.25), atol=1e-7)

    with pytest.raises(ValueError, match="Name fewer `axes`"):
        plot.density(plane, result)
    with pytest.raises(ValueError, match="`axes`"):
        plot.density(plane, result, "z")


@pytest.mark.parametrize("axes", ["x", ["x", "y"]])
def test_an_animation_has_a_frame_for_each_time_on_one_scale(flight, axes, ax, tmp_path):
    plane, result = flight
    plot.animate(plane, result, axes, fps=5, ax=ax).save(tmp_path / "a.gif", "pillow", dpi=20)
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames == 3 and gif.info["duration"] == 200
    frames = np.asarray(g.density(plane, result.states, axes))
    assert ax.get_title() == "time = 2"
    if axes == "x":
        assert_allclose(ax.lines[0].get_ydata(), frames[-1])
        assert ax.get_ylim()[1] > frames.max()
    else:
        assert_allclose(mesh(ax)[2], frames[-1].T)
        assert_allclose(ax.collections[0].get_clim(), [0, frames.max()])


def test_a_history_tells_the_best_start_from_the_others(ax):
    found = qd.control.optimize(lambda x: (x**2 - 1) ** 2 + x / 4 + 1, [1.01, -1.01], starts=2)
    best = np.argmin(found.losses)
    assert plot.history(found, c="red", ax=ax) is ax
    assert_array_equal(curves(ax)["best start"], found.histories[best])
    assert_array_equal(curves(ax)["other starts"], found.histories[1 - best])
    assert labels(ax) == ("step", "loss") and ax.get_yscale() == "log"
    negative = dataclasses.replace(found, histories=found.histories - 1)
    assert plot.history(negative).get_yscale() == "linear"


@pytest.mark.medium
def test_a_precision_study(ax):
    study = qd.verify.precision_study(turned, tol=1e-3)
    assert plot.precision(study, ls=":", ax=ax) is ax and labels(ax) == ("time", "error of state")
    found, state = curves(ax), study.differences["state"]
    assert_allclose(ax.lines[0].get_data(), [TIMES, state.total], atol=1e-15)
    assert_array_equal(found["single, rounding alone"], state.rounding)
    assert_allclose(found["tol"], 1e-3)
    for run in ("single", "double"):
        assert_allclose(found[f"{run}, estimated"], study.values[run].error)
    found = curves(plot.precision(study, "expect.z"))
    assert_array_equal(found["single"], study.differences["expect.z"].total)
    with pytest.raises(ValueError, match="`name` must be one of"):
        plot.precision(study, "other")
    with pytest.raises(ValueError, match="nothing over time"):
        plot.precision(qd.verify.precision_study(lambda: jax.numpy.ones(2)))


def test_a_roofline(ax):
    machine = Machine.preset("A100")
    device = machine.hosts[0].named()["gpu:0"]
    assert {"memory, single", "memory, double"} <= set(entries(plot.roofline(machine)))
    prediction = predict(Sizes(qubits=24, depth=4), machine, devices="gpu:0")
    assert plot.roofline(machine, prediction, ax=ax) is ax
    intensity, rate = ax.lines[0].get_data()
    assert_allclose(1e9 * rate, np.minimum(device.flops.double, device.bandwidth * intensity))
    assert np.isclose(intensity, device.flops.double / device.bandwidth).any()
    longest = max(prediction.breakdown, key=lambda part: part.seconds)
    (point,) = (c for c in ax.collections if c.get_label().startswith(f"{longest.kernel},"))
    expected = longest.flops / longest.bytes, longest.flops / longest.seconds / 1e9
    assert_allclose(point.get_offsets()[0], expected)
    with pytest.raises(ValueError, match="`device` must be one of"):
        plot.roofline(machine, device="gpu:9")


def test_hinton_diagrams_and_bars():
    ax = qd.plot.hinton(qd.tensor(qd.sigmaz(), qd.number(3)))
    (squares,) = ax.collections
    assert squares.get_array().tolist() == [1, 2, -1, -2]
    sides = [np.ptp(path.vertices[:, 0]) for path in squares.get_paths()]
    assert np.isclose((sides[1] / sides[0]) ** 2, 2)
    assert [x.get_text() for x in ax.get_yticklabels()] == ["00", "01", "02", "10", "11", "12"]

    ax = qd.plot.process(qd.channels.from_kraus([qd.expm(-0.25j * np.pi * qd.sigmay())]))
    centres = [path.vertices[:4].mean(0).round().tolist() for path in ax.collections[0].get_paths()]
    assert centres == [[0, 0], [2, 0], [0, 2], [2, 2]]
    assert np.allclose(ax.collections[0].get_array(), [0, np.pi / 2, -np.pi / 2, 0])

    bars = qd.plot.fock(qd.thermal_dm(20, 1.0)).patches
    assert np.allclose([bar.get_height() for bar in bars[:3]], [0.5, 0.25, 0.125], atol=1e-5)
    assert np.isclose(qd.plot.qfunc(qd.basis(5, 0)).collections[0].get_array().max(), 0.5 / np.pi)
    with pytest.raises(ValueError, match="up to 256 levels"):
        qd.plot.hinton(qd.eye((2,) * 24))
