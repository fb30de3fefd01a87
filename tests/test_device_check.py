"""The verification route passes a sound device, and names each fault that is planted."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quantumdyn as qd
from quantumdyn.cli import main
from quantumdyn.engines.xla import primitive
from quantumdyn.linalg import planes
from quantumdyn.methods.magnus import Magnus
from quantumdyn.operators import fusion
from quantumdyn.operators.explicit import Banded
from quantumdyn.verify import Fault, device_check


@pytest.fixture
def plant(monkeypatch):
    def patch(*arguments):
        monkeypatch.setattr(*arguments)
        jax.clear_caches()

    yield patch
    jax.clear_caches()


def failures(report):
    assert not report and report.fault in str(report)
    return {(check.stage, check.name): check for check in report.checks if check.fault}


@pytest.mark.slow
def test_the_command_on_a_named_device_and_too_little_precision(capsys):
    assert main(["verify", "--device", "cpu:1", "--precision", "single", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] and report["device"] == "cpu:1" and report["bits"]["accumulate"] == 24
    assert len({check["stage"] for check in report["checks"]}) == 7 and not report["skipped"]

    assert main(["verify", "--device", "cpu:1", "--precision", "single", "--periods", "1e5"]) == 1
    assert "FAILS: too little precision" in capsys.readouterr().out

    with pytest.raises(SystemExit, match="2"):
        main(["verify", "--device", "gpu:99"])
    assert "no device 'gpu:99'. There are: " in capsys.readouterr().err


@pytest.mark.medium
@pytest.mark.parametrize(
    "slip", [lambda part: part.conj(), lambda part: part.map(lambda x: 1.00001 * x)]
)
def test_a_porting_error_large_or_small(plant, slip):
    plant(Banded, "act", lambda self, y, axis=0, act=Banded.act: slip(act(self, y, axis)))
    report = device_check()
    assert report.fault == Fault.PORTING_ERROR and "short runs" in report.skipped
    assert ("actions", "banded") in failures(report) and ("actions", "dense") not in failures(
        report
    )


@pytest.mark.medium
def test_a_fused_kernel_that_differs_from_its_plain_expression(plant):
    plant(
        fusion,
        "_one_diagonal",
        lambda size, terms, fuse=fusion._one_diagonal: fuse(size, terms).dag(),
    )
    (check,) = failures(device_check()).values()
    assert check.fault == Fault.PORTING_ERROR and "plain expression is right" in check.evidence


@pytest.mark.medium
def test_products_in_tf32(plant):
    def tf32(matrix, y, axis=0, product=planes.real_product):
        return product(*(jax.lax.reduce_precision(x, 8, 10) for x in (matrix, y)), axis)

    plant(planes, "real_product", tf32)
    report = device_check(precision="single")
    assert {check.fault for check in failures(report).values()} == {Fault.DIFFERENT_ARITHMETIC}
    assert report.bits == {"multiply": 11, "accumulate": 24, "store": 24, "default": 24}


@pytest.mark.medium
def test_an_unstable_method(plant):
    def amplifying(self, plan, state, scratch, accepted, advance=Magnus.advance):
        state, scratch = advance(self, plan, state, scratch, accepted)
        return jax.tree.map(lambda x: (1 + 1e-6) * x, state), scratch

    plant(Magnus, "advance", amplifying)
    (check,) = failures(device_check()).values()
    assert check.fault == Fault.UNSTABLE_METHOD and check.stage == "short runs"


@pytest.mark.slow
def test_a_permuted_batch(plant):
    def permuted(*arguments, run=primitive.map_tiles):
        return [jnp.roll(x, 1, -1) for x in run(*arguments)]

    plant(primitive, "map_tiles", permuted)
    report = device_check()
    assert report.fault == Fault.PORTING_ERROR
    assert {stage for stage, _ in failures(report)} == {"shuffled batches"}
    assert all("index is mixed up" in check.evidence for check in failures(report).values())


def test_a_product_that_leaves_its_precision_open_is_reported(single):
    def user(x, precision):
        return jnp.matmul(x, x, precision=precision).astype(jnp.bfloat16)

    def report(precision, platform="cuda"):
        return qd.verify.arithmetic_report(user, np.eye(4), precision, platform=platform)

    assert not report(None) and "TF32" in report(None).products[0].multiply
    assert not report("TF32_TF32_F32") and report(None, "cpu")
    assert not qd.verify.arithmetic_report(lambda x: user(user(x, "highest"), "highest"), np.eye(4))
    assert report("highest") and report("highest").stored == ["bfloat16", "float32"]
