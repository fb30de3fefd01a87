"""The model's formulas, on machines written by hand. Its accuracy is in the benchmarks."""

import json
import math
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_circuits import fourier, ladder

import quantumdyn as qd
from quantumdyn.circuits import Circuit, simulate
from quantumdyn.circuits import gates as g
from quantumdyn.cli import main
from quantumdyn.performance import (
    Machine,
    Sizes,
    break_even,
    calibrate,
    plan,
    predict,
    scaling,
    timed,
)
from quantumdyn.performance.counting import counted
from quantumdyn.performance.roofline import Work, cost

CPU = {
    "platform": "cpu",
    "memory": 1e12,
    "bandwidth": 2e10,
    "flops": {"single": 2e11, "double": 1e11},
    "launch": 1e-6,
    "caches": [{"size": 2e6, "bandwidth": 2e11}],
}
LINK = {"latency": 1e-5, "bandwidth": 1e10}
FIELDS = {
    "format_version": 1,
    "hosts": [{"devices": [{"preset": "A100", "count": 2}, CPU], "link": LINK, "count": 2}],
    "network": LINK,
}
CLUSTER, H100 = Machine.from_dict(FIELDS), Machine.preset("H100", gpus=8)


def cpus(count=1, **fields):
    host = {"devices": [CPU | {"count": count} | fields], "link": LINK, "overlap": 2}
    return Machine.from_dict({"format_version": 1, "hosts": [host]})


def seconds_of(prediction, kernel):
    return sum(part.seconds for part in prediction.breakdown if kernel in part.kernel)


def test_the_roofline_knows_caches_filling_and_launches():
    efficiency = {"double": {"k": [[1, 1.0]], "k 3": [[1e6, 0.8], [1e8, 0.2]]}}
    cpu, gpu = cpus(efficiency=efficiency).hosts[0].devices[0], H100.hosts[0].devices[0]
    for work, seconds, limit in (
        (Work("k", 1e9, 1e9), 0.05, "bandwidth"),
        (Work("k", 1e9, 1e5), 0.005, "bandwidth"),
        (Work("k", 1e9, 1e9, flops=1e10), 0.1, "arithmetic"),
        (Work("k 4", 1e9, 1e7), 0.05 / 0.4, "bandwidth"),
        (Work("k", 0, 1), 0, "launches"),
    ):
        assert cost(work.times(3), cpu, "double") == (pytest.approx(3 * (seconds + 1e-6)), limit)
    full, half = (Work("k", 1e9, 16 * gpu.lanes * share, launches=0) for share in (1, 0.5))
    assert cost(half, gpu, "double")[0] == pytest.approx(2 * cost(full, gpu, "double")[0])


def test_operations_are_counted_from_the_program():
    def run(a, x):
        return jax.lax.scan(lambda x, _: (a @ x + x, None), x, length=5)[0]

    count = counted(jax.make_jaxpr(run)(np.eye(30), np.ones((30, 7))).jaxpr)
    assert (count.flops, count.elementwise) == (5 * 2 * 30 * 30 * 7, 5 * 30 * 7)


def test_the_gate_kernels_work_is_that_of_their_schedule():
    # Each pair's five gates are one matrix, and nothing is left for another.
    pairs = [g.ry(0.1, range(20)), g.cz(range(0, 20, 2), range(1, 20, 2)), g.rx(0.2, range(20))]
    circuit = Circuit(20, pairs)
    found = predict(circuit, cpus(), given_state=True)
    parts = {part.kernel: part for part in found.breakdown}
    assert (
        parts["two-qubit matrices"].flops == 10 * 30 * 2**20 and "one-qubit matrices" not in parts
    )
    assert parts["tile copies"].calls == simulate(circuit, qd.basis(2**20, 0)).stats["passes"]
    assert found.compile_seconds == 0 and 2 < found.peak_bytes / (16 * 2**20) < 2.5


@pytest.mark.xla
def test_a_circuits_work_is_that_of_its_plan_and_nothing_is_compiled(compilations):
    circuit, _ = ladder(12, 9), predict(Circuit(1), cpus())
    compilations.clear()
    found = predict(circuit, cpus(), given_state=True)
    assert not compilations and not found.calibrated and "given" in str(found)
    product = next(part for part in found.breakdown if part.kernel == "product 4")
    assert product.calls == simulate(circuit, qd.basis(2**12, 0)).stats["passes"]
    assert product.flops == product.calls * 8 * 16 * 2**12
    assert found.seconds == pytest.approx(sum(part.seconds for part in found.breakdown))
    assert json.loads(found.to_json())["configuration"]["devices"] == ["cpu:0"]


@pytest.mark.slow
@pytest.mark.xla
@pytest.mark.parametrize("count", [1, 4])
def test_a_circuits_memory_is_xlas(count):
    circuit = Circuit(21, [ladder(21, 6), fourier(21)])
    found = predict(circuit, cpus(count), devices="cpu")
    run = jax.jit(lambda angles: simulate(circuit.with_angles(angles), plan=found).state)
    used = run.lower(circuit.angles).compile().memory_analysis()
    expected = count * (used.temp_size_in_bytes + used.output_size_in_bytes)
    assert found.peak_bytes == pytest.approx(expected, rel=0.15)


def test_time_follows_size_depth_batch_precision_and_load():
    def seconds(qubits=26, depth=40, machine=cpus(), **options):  # noqa: B008
        return predict(
            Sizes(qubits=qubits, depth=depth), machine, given_state=True, **options
        ).seconds

    usual = seconds()
    assert seconds(depth=80) / usual == pytest.approx(2, rel=0.1)
    assert seconds(qubits=27) / usual == pytest.approx(2, rel=0.1)
    assert seconds(batch=3) / usual == pytest.approx(3, rel=0.01)
    assert seconds(precision="single") / usual == pytest.approx(0.5, rel=0.05)
    assert seconds(machine=cpus(load=0.75)) / usual == pytest.approx(4, rel=0.01)


def test_unequal_devices_share_by_speed_and_equal_shares_wait():
    machine, circuit = cpus(2).with_load({"cpu:1": 2 / 3}), ladder(26, 20)
    by_speed = predict(circuit, machine, devices="cpu", hybrid=True)
    equal = predict(circuit, machine, devices="cpu", shares=[1, 1])
    assert by_speed.shares == {"cpu:0": 0.75, "cpu:1": 0.25}
    assert 1.8 < equal.seconds / by_speed.seconds <= 2
    assert seconds_of(equal, "waiting") > 0.6 * equal.seconds > 50 * seconds_of(by_speed, "waiting")
    ways = [way.configuration for way in plan(circuit, machine).ranked]
    assert next(way for way in ways if len(way.devices) == 2).hybrid


def test_exchanges_take_the_link_that_they_cross():
    circuit = ladder(30, 20)
    within = predict(circuit, CLUSTER, devices="gpu")
    across = predict(circuit, CLUSTER, devices="gpu:0", hosts=2)
    assert seconds_of(within, "network") == seconds_of(across, "exchange") == 0
    part = next(part for part in across.breakdown if part.kernel == "network")
    assert part.seconds == pytest.approx(part.calls * (1e-5 + 16 * 2**28 / 1e10))
    slow = Machine.from_dict(FIELDS | {"network": LINK | {"bandwidth": 1e8}})
    assert predict(circuit, slow, hosts=2).bottleneck == "network on gpu:0, limited by link"


@pytest.mark.medium
def test_the_planner_rules_out_what_does_not_fit_or_is_too_coarse():
    circuit = ladder(33, 10)
    found = plan(circuit, CLUSTER)
    assert "GB" in found.ruled_out["gpu:0, double"] and "single precision" in found.ruled_out
    assert all(way.fits for way in found.ranked)
    assert found.best.seconds <= 1.02 * min(way.seconds for way in found.ranked)
    spilled = next(way for way in found.ranked if way.configuration.devices == ("gpu:0",))
    assert spilled.configuration.hybrid and seconds_of(spilled, "transfer") > 0
    assert plan(ladder(24, 10), cpus(), tol=1e-3).configuration.precision == "single"
    assert plan(ladder(24, 4000), cpus(), tol=1e-3).configuration.precision == "double"
    with pytest.raises(qd.TooLargeError, match="GB"):
        plan(ladder(40, 2), H100)


def test_a_preset_has_only_the_memory_that_jax_takes():
    # Two states of 31 qubits in double precision are 69 GB: less than the card, more than 75% of
    # it.
    found = predict(Sizes(qubits=31, depth=1), H100, precision="double")
    assert 60e9 < found.peak_bytes < 80e9 and not found.fits


def test_a_deep_circuit_is_ranked_by_a_sample():
    circuit = Circuit(22, [ladder(22, 40), [g.rz(0.1, 0)] * 2600, ladder(22, 40)])
    best = plan(circuit, cpus()).best
    exact = predict(circuit, cpus(), fusion=best.configuration.fusion)
    assert best.seconds == pytest.approx(exact.seconds, rel=0.3) and "sample" in str(best)


def test_scaling_begins_where_the_state_fits():
    curve = scaling(Sizes(qubits=34, depth=10), H100, up_to=256)
    assert curve.devices == [16, 32, 64, 128, 256] and "not measurements" in str(curve)
    assert_allclose(
        curve.efficiency, 16 * curve.seconds[0] / np.multiply(curve.devices, curve.seconds)
    )
    assert curve.seconds[-1] < curve.seconds[0] / 4


def test_simulate_takes_a_plan():
    circuit = ladder(12, 3).with_angles(np.arange(36.0))
    expected, machine = simulate(circuit).state, cpus(2).with_load({"cpu:1": 0.5})
    result = simulate(circuit, plan=predict(circuit, machine, devices="cpu", shares=[3, 1]))
    assert result.stats["shares"] == {"cpu:0": 0.75, "cpu:1": 0.25}
    assert_allclose(result.state, expected, atol=1e-15)
    coarse = plan(circuit, cpus(), tol=1e-3, precision="single")
    assert simulate(circuit, plan=coarse).state.dtype == np.complex64
    assert qd.get_precision() == "double"
    for call, message in (
        (lambda: simulate(circuit, plan=coarse, fusion=3), "not both"),
        (lambda: jax.jit(lambda: simulate(circuit, plan=coarse))(), "single precision"),
        (lambda: simulate(circuit, plan=predict(circuit, H100)), "no device 'gpu:0'"),
        (lambda: simulate(circuit, plan="fast"), "must come from"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def flipped(x, tol=None):
    return qd.sesolve(x * qd.sigmax(), [1, 0], [0, 1], tol=tol).final[0].real


@pytest.mark.medium
def test_sweep_takes_a_plan_that_keeps_its_accuracy():
    axes = {"x": np.linspace(0, 1, 40)}
    found = plan(flipped, cpus(), axes=axes)
    assert found.configuration.precision == "double" and len(found.ranked) > 1
    assert_allclose(qd.sweep(flipped, axes, plan=found).values, np.cos(axes["x"]), atol=1e-14)
    loose = plan(lambda x: flipped(x, 1e-3), cpus(), axes=axes)
    assert "single" in {way.configuration.precision for way in loose.ranked}


@pytest.mark.slow
def test_single_precision_is_not_offered_where_it_would_spoil_the_inputs_or_the_phase():
    def detuned(w):
        H = 1e-3 * (w - 5e9) * qd.sigmaz() + 3 * qd.sigmax()
        return qd.sesolve(H, [1, 0], [0, 1], tol=1e-3).final

    def long(w):
        return qd.sesolve(w * qd.sigmaz() + qd.sigmax(), [1, 0], [0, 1e4], tol=1e-3).final

    for fn, values in ((detuned, 5e9 + np.linspace(-2e3, 2e3, 99)), (long, np.linspace(1, 9, 99))):
        assert "single precision" in plan(fn, cpus(), axes={"w": values}).ruled_out

    def demodulated(w):
        return qd.sesolve(qd.sigmax(), [1, 0], [0, 1], tol=1e-3).final * jnp.exp(1e6j * w)

    axes = {"w": np.linspace(1, 9, 99)}
    assert "single precision" in plan(demodulated, cpus(), axes=axes).ruled_out


def test_odd_and_mixed_hosts_are_planned():
    circuit, odd = Sizes(qubits=34, depth=2), Machine.preset("A100", gpus=6, hosts=8)
    assert len(plan(circuit, odd).configuration.devices) == 4
    assert scaling(circuit, odd, up_to=100).devices == [16, 32, 64]
    plain, accelerated = {"devices": [CPU]}, FIELDS["hosts"][0]
    first, last = (FIELDS | {"hosts": x} for x in ([accelerated, plain], [plain, accelerated]))
    assert "gpu:0" in plan(circuit, Machine.from_dict(first)).configuration.devices
    assert "devices that the first host lacks" in plan(circuit, Machine.from_dict(last)).ruled_out


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: predict(ladder(9, 1), "H100"), "`machine` must come"),
        (lambda: predict("qreg q[1];", H100), "`work` must be"),
        (lambda: predict(ladder(9, 1), H100, devices="cpu"), "must name some of"),
        (lambda: predict(ladder(9, 1), H100, hosts=2), "at most the machine's 1"),
        (lambda: predict(ladder(3, 1), H100, devices="gpu"), "too few"),
        (lambda: predict(ladder(31, 1), H100, precision="single"), "at most 30"),
        (lambda: predict(ladder(9, 1), H100, precision="half"), "'single' or 'double'"),
        (lambda: predict(ladder(20, 1), H100, hybrid=True), "lists no CPU"),
        (lambda: predict(ladder(9, 1), H100, steps=5), "for a function"),
        (lambda: predict(lambda: simulate(Circuit(1, g.h(0))), H100), "takes a `Circuit`"),
        (
            lambda: predict(lambda: jax.lax.while_loop(lambda x: x > 0, flipped, 1.0), H100),
            "no loop",
        ),
        (lambda: predict(lambda: flipped(math.nan), H100), "not finite|fails as"),
        (lambda: Sizes(qubits=3, steps=5), "give `qubits` and `depth`"),
        (lambda: H100.with_load({"gpu:8": 0.5}), "no device 'gpu:8'"),
        (lambda: Machine.preset("V100"), "A100"),
        (lambda: break_even(cpu=1.0, accelerator=0.5), "`setup` is needed"),
        (lambda: break_even(cpu=-1.0, accelerator=0.5, setup=1), "`cpu` must be"),
        (lambda: timed(lambda: 1.0, check=lambda x: x), "true or false"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_saved_machine_loads(tmp_path):
    CLUSTER.save(tmp_path / "m.json")
    assert Machine.load(tmp_path / "m.json") == CLUSTER
    for name in ("machine-v1.json", "machine-v1-calibrated.json"):
        path = Path(__file__).parent / "data" / name
        assert Machine.load(path).to_dict() == json.loads(path.read_text())
        assert predict(ladder(20, 10), Machine.load(path)).calibrated
    with_rates = cpus(native={"gates": 2e9})
    with_rates.save(tmp_path / "m.json")
    assert Machine.load(tmp_path / "m.json").hosts[0].devices[0].native == {"gates": 2e9}
    assert (with_rates.to_dict()["format_version"], CLUSTER.to_dict()["format_version"]) == (2, 1)
    with pytest.raises(ValueError, match=r"devices\[0\].native.gates`.*greater than 0"):
        cpus(native={"gates": 0})
    for text, message in (('{"a": 1,\n?}', "line 2"), ('{"a": 1, "a": 2}', "`a` is given twice")):
        (tmp_path / "m.json").write_text(text)
        with pytest.raises(ValueError, match=f"m.json is no valid machine: .*{message}"):
            Machine.load(tmp_path / "m.json")


def places(node, path=""):
    """Every container, its key, and the path of that field."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in list(keys):
        own = f"{path}[{key}]" if isinstance(key, int) else f"{path}.{key}".lstrip(".")
        yield node, key, own
        yield from places(node[key], own)


def test_every_wrong_or_missing_field_is_named():
    fields, optional = json.loads(json.dumps(FIELDS)), ("count", "caches", "preset")
    for node, key, path in places(fields):
        right = node[key]
        for wrong in (-1, "fast", True, math.nan):
            node[key] = wrong
            with pytest.raises(ValueError) as error:
                Machine.from_dict(fields)
            assert f"`{path}`" in str(error.value).replace("`, `preset", ".preset")
        if isinstance(key, str) and key not in optional:
            del node[key]
            with pytest.raises(ValueError, match=f"{key}`"):
                Machine.from_dict(fields)
        node[key] = right
    fields["hosts"][0]["devices"][1]["bandwith"] = 1
    with pytest.raises(ValueError, match=r"devices\[1\].bandwith`.*mean `bandwidth`"):
        Machine.from_dict(fields)


def test_break_even():
    assert break_even(setup=6, cpu=4e-3, accelerator=1e-3).steps == pytest.approx(2000)
    assert break_even(
        setup=6, cpu=4, accelerator=1, steps=1000, transfer=1e-3
    ).steps == pytest.approx(3000)
    never = break_even(setup=0, cpu=4e-3, accelerator=1e-3, transfer=5e-3)
    assert never.steps == math.inf and "never" in str(never) and never.to_dict()["steps"] is None
    assert break_even(setup=1, cpu=0.8, accelerator=0.7, transfer=0.1).steps == math.inf


def test_the_timer_waits_and_tells_compiling_apart():
    calls = []

    def slow(x):
        calls.append(time.sleep(0.02))
        return x

    run = jax.jit(lambda x: jax.pure_callback(slow, jax.typeof(x), x) + 1)
    found = timed(run, np.ones(3), device="cpu:1", repeats=2, budget=0, check=lambda y: y == 2)
    assert len(calls) == 3 and found.seconds >= 0.02 and found.ok and not found.recompiles
    assert 0 < found.compile_seconds < found.first_seconds
    assert found.value.device == jax.devices()[1] and found.device == "cpu:1"
    facts = json.loads(found.to_json())
    assert facts["inputs"] == facts["outputs"] == ["float64[3]"] and facts["precision"] == "double"
    assert facts["versions"]["jax"] == jax.__version__

    anew = timed(lambda: jax.jit(lambda: jnp.ones(2))(), budget=0)
    assert anew.recompiles and anew.ok is None
    even = break_even(cpu=100.0, accelerator=found, steps=10)
    assert even.steps == pytest.approx(even.setup / (10 - found.seconds / 10)) and even.setup > 0
    with pytest.warns(qd.AccuracyWarning):
        failed = timed(lambda: simulate(Circuit(1, g.h(0)), tol=1e-30), budget=0)
    with pytest.raises(ValueError, match="accuracy check"):
        break_even(cpu=1.0, accelerator=failed)


@pytest.mark.medium
def test_the_plan_command(tmp_path, capsys):
    (tmp_path / "a.qasm").write_text(qd.circuits.to_qasm(ladder(28, 4)))
    cpus().save(tmp_path / "m.json")
    assert main(["plan", str(tmp_path / "a.qasm"), "--machine", str(tmp_path / "m.json")]) == 0
    printed = capsys.readouterr().out
    assert "Predicted on cpu:0" in printed and "\n  512 " in printed and "datasheet" in printed
    assert main(["plan", "--qubits", "36", "--depth", "5", "--machine", "A100", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["plan"] is None and report["scaling"]["devices"][0] == 64


@pytest.mark.slow
def test_calibration_measures_all_that_the_model_needs(tmp_path, monkeypatch):
    monkeypatch.setattr("quantumdyn.performance.probes._STATE_SIZES", {"cpu": (17, 18, 19)})
    monkeypatch.setattr("quantumdyn.performance.calibration._SAMPLE_SECONDS", 1e-3)
    machine = calibrate(["cpu:0", "cpu:1"])
    machine.save(tmp_path / "m.json")
    (host,) = machine.hosts
    assert Machine.load(tmp_path / "m.json") == machine and list(host.named()) == ["cpu:0", "cpu:1"]
    found = predict(Circuit(16, [ladder(16, 4), fourier(16)]), machine, devices="cpu")
    kernels = {part.kernel for part in found.breakdown} - {"call", "exchange", "waiting"}
    assert found.calibrated and kernels <= set(host.devices[0].efficiency["double"])
    assert host.devices[0].native.keys() >= {"sparse solves"} and host.devices[0].model != "cpu"
