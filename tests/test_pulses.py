import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import BSpline

from quantumdyn import control
from quantumdyn.control import Fourier, FreeDuration, Pulse, Response, Slices, Spline

KEY = jax.random.key(0)
OMEGAS = np.linspace(0, 400, 4001)
STORED = Path(__file__).parent / "data" / "pulse-v1.json"


def network(key=KEY):
    return eqx.nn.MLP("scalar", 2, 8, 1, key=key)


def full_pulse():
    return Pulse(
        Fourier([[1.0, -2.0], [0.5, 0.3], [-0.2, 0.9]], kind="cosine"),
        FreeDuration(3.0, 2.0, 5.0),
        slices=8,
        bounds=[(-1, 2), (-np.inf, np.inf)],
        modulus=1.5,
        zero_ends=True,
        band_limit=6.0,
        response=Response([0, 5, 20], [1, 0.8 - 0.3j, 0.1j], settle=2),
    )


def test_bases():
    c, x = np.array([0.3, -1, 2, 0.5, 1]), np.linspace(0, 1, 10)
    angles = np.pi * np.outer(x, np.arange(5))
    cases = [
        (Slices(c), np.repeat(c, 2)),
        (Fourier(c), np.sin(angles + np.pi * x[:, None]) @ c),
        (Fourier(c, kind="cosine"), np.cos(angles) @ c),
        (Spline(c), BSpline([0, 0, 0, 0, 0.5, 1, 1, 1, 1], c, 3)(x)),
    ]
    for shape, expected in cases:
        pulse = Pulse(shape, 5.0, slices=10)
        assert_allclose(pulse.values[:, 0], expected, atol=1e-14)
        assert_allclose(pulse.signals[0](np.arange(10) / 2 + 0.25), expected, atol=1e-14)


@pytest.mark.parametrize("band_limit", [None, 9.0])
@pytest.mark.parametrize("seed", range(3))
def test_all_limits_hold_at_once(seed, band_limit):
    key, scale = jax.random.key(seed), 10.0 ** (seed - 1)
    shapes = [kind.random(key, 10, 2, scale=scale) for kind in (Slices, Fourier, Spline)]
    limits = {"bounds": [(-0.2, 0.9), (-2, 2)], "modulus": 1.0, "band_limit": band_limit}
    for shape in [*shapes, network(key)]:
        u = np.asarray(Pulse(shape, 2.0, slices=40, zero_ends=True, **limits).values)
        assert u.any() and not u[[0, -1]].any()
        assert -0.2 <= u[:, 0].min() <= u[:, 0].max() <= 0.9 and np.hypot(*u.T).max() <= 1
        if band_limit:
            spectrum = abs(np.fft.rfft(np.concatenate([u, -u[-2:0:-1]]), axis=0))
            assert spectrum[2 * np.pi * np.fft.rfftfreq(78, 0.05) > band_limit].max() < 1e-12


@pytest.mark.medium
def test_a_response_delays_and_smooths():
    step, width = Slices(np.ones(200)), 0.01
    delayed = Pulse(step, 2.0, response=Response(OMEGAS, np.exp(-0.03j * OMEGAS), settle=5))
    assert_allclose(delayed.values[:, 0], np.pad(np.ones(200), (3, 2)), atol=1e-12)
    assert_allclose(delayed.times, [0, 2.05])
    from_above_zero = Response(OMEGAS[1500:], np.exp(-0.03j * OMEGAS[1500:]), settle=5)
    assert_allclose(Pulse(step, 2.0, response=from_above_zero).values, delayed.values, atol=1e-11)
    with pytest.warns(RuntimeWarning, match="`settle`"):
        smoothed = Pulse(step, 2.0, response=Response(OMEGAS, 1 / (1 + 0.3j * OMEGAS)))
    middles = width * (np.arange(200) + 0.5)
    assert_allclose(smoothed.values[:, 0], 1 - np.exp(-middles / 0.3), atol=3e-3)


def test_samples_for_a_generator_keep_the_area():
    pulse = Pulse(Slices([[1.0, 0], [3, 1], [-1, 2]]), 3.0)
    times, samples = pulse.sample(2.0)
    assert_allclose(times, np.arange(6) / 2)
    assert_allclose(samples, np.repeat(pulse.values, 2, axis=0))
    assert_allclose(pulse.sample(0.5)[1], [[2, 0.5], [-0.5, 1]])


def test_a_pulse_survives_a_file_exactly(tmp_path):
    pulse, path = full_pulse(), tmp_path / "pulse.json"
    control.save_pulse(pulse, path)
    assert eqx.tree_equal(control.load_pulse(path), pulse)
    assert [file.name for file in tmp_path.iterdir()] == ["pulse.json"]


def test_a_file_of_format_one_opens(tmp_path):
    assert_allclose(control.load_pulse(STORED).values, full_pulse().values, atol=1e-14)
    windows = tmp_path / "pulse.json"
    windows.write_bytes(STORED.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert eqx.tree_equal(control.load_pulse(windows), control.load_pulse(STORED))


def test_a_users_module_needs_its_like(tmp_path):
    pulse, path = Pulse(network(), 2.0, transform=jnp.tanh), tmp_path / "pulse.json"
    control.save_pulse(pulse, path)
    like = Pulse(network(jax.random.key(1)), 1.0, transform=jnp.tanh)
    assert_array_equal(control.load_pulse(path, like=like).values, pulse.values)
    with pytest.warns(RuntimeWarning, match="`like`"):
        assert_allclose(control.load_pulse(path).values, pulse.values, atol=1e-15)
    with pytest.raises(ValueError, match="`like`"):
        control.load_pulse(path, like=Pulse(network(), 1.0, transform=jnp.sin))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": 2}, "format_version"),
        ({"format": "other"}, "not a pulse"),
        ({"duration": 4.0}, "`duration`"),
        ({"zero_ends": False}, "`commands`"),
        ({"shape": {"type": "spline"}}, "weights"),
        ({"moduli": [[0, 5, 1.5]]}, r"`moduli\[0\]\[1\]` must be an integer from 0 to 1"),
        ({"moduli": [[0, 0, 1.5]]}, "separate pairs"),
        ({"bounds": [[-1, 2]]}, "`bounds` must be a list with an entry for each of 2"),
        ({"bounds": [[2, -1], None]}, r"`bounds\[0\]`"),
        ({"slices": 10**12}, "`slices` must be 8"),
        ({"zero_ends": "false"}, "`zero_ends` must be true or false"),
    ],
)
def test_bad_files_are_refused_with_the_cause(changes, cause, tmp_path):
    path = tmp_path / "pulse.json"
    path.write_text(json.dumps(json.loads(STORED.read_text()) | changes))
    with pytest.raises(ValueError, match=cause):
        control.load_pulse(path)


def test_every_malformed_field_is_named(tmp_path):
    def fields(entry):
        for key in list(entry):
            yield entry, key
            yield from fields(entry[key]) if isinstance(entry[key], dict) else ()

    record, path = json.loads(STORED.read_text()), tmp_path / "pulse.json"
    for entry, key in fields(record):
        good = entry[key]
        for bad in ("text", [[1], [1, 2]], [None], float("nan"), 10**400):
            entry[key] = bad
            path.write_text(json.dumps(record))
            with pytest.raises(ValueError, match=rf"[`.]{key}[`\[]"):
                control.load_pulse(path)
        entry[key] = good


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bounds": (1, -1)}, "`bounds`"),
        ({"bounds": (1, 2), "zero_ends": True}, "include zero"),
        ({"bounds": (0, 2), "band_limit": 9}, "surround zero"),
        ({"modulus": 1}, "pairs"),
        ({"slices": 6}, "multiple"),
        ({"band_limit": 0.1, "zero_ends": True}, "no mode"),
        ({"transform": lambda u: 1j * u}, "real"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        Pulse(Slices(np.ones(4)), 1.0, **options)


def test_limits_leave_a_first_guess_alone():
    guess = np.array([0.15, 0.5, 0.15, 0.8, 0.3])
    pulse = Pulse(Slices(guess), FreeDuration(1.01, 1, 3), bounds=(0, 1), zero_ends=True)
    assert_allclose(pulse.commands[:, 0], [0, 0.5, 0.15, 0.8, 0])
    assert_allclose(pulse.duration, 1.01)
    assert_allclose(Pulse(Spline(np.ones(4)), 1.0, zero_ends=True).commands[10:90], 1)
