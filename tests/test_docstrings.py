"""Whatever users call or construct has an example in its docstring, and every example runs."""

import doctest
import enum
import importlib
import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from test_reference import NAMES

import quantumdyn as qd
from quantumdyn._reports import Report

PACKAGE = Path(qd.__file__).parent
# The examples of these subpackages take over two seconds.
SLOW = {"control", "grid", "methods", "mps", "performance", "plot", "verify"}

# Users get these from the package, or derive from them, and do not construct them.
RETURNED_KINDS = (qd.results.Outcome, Report, Exception, enum.Enum)
NOT_CONSTRUCTED = {
    qd.Swept,
    qd.baths.Bath,
    qd.baths.Expansion,
    qd.circuits.gates.Gates,
    qd.control.Fitted,
    qd.control.Optimized,
    qd.grid.Moments,
    qd.methods.Attempt,
    qd.methods.Method,
    qd.models.Fluxonium,
    qd.models.RydbergArray,
    qd.models.Transmon,
    qd.noise.NoiseSpectrum,
    qd.performance.Configuration,
    qd.results.Auxiliaries,
}


def modules_with_examples():
    """Their names, by subpackage. Those that are in none go under "top"."""
    found = {}
    for path in sorted(PACKAGE.rglob("*.py")):
        if ">>> " in path.read_text(encoding="utf-8"):
            parts = path.relative_to(PACKAGE).with_suffix("").parts
            name = ".".join(("quantumdyn", *parts)).removesuffix(".__init__")
            found.setdefault(parts[0] if len(parts) > 1 else "top", []).append(name)
    return found


MODULES = modules_with_examples()


@pytest.mark.medium
@pytest.mark.parametrize(
    "subpackage", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in MODULES]
)
def test_the_examples_run(subpackage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")
    names = {"qd": qd, "np": np, "jax": jax, "jnp": jnp}
    attempted = failed = 0
    for module in map(importlib.import_module, MODULES[subpackage]):
        outcome = doctest.testmod(module, globs=names, verbose=False)
        attempted, failed = attempted + outcome.attempted, failed + outcome.failed
        plt.close("all")
    assert attempted > 0 and failed == 0


def needs_an_example(value):
    if not inspect.isclass(value):
        return callable(value)
    is_returned = issubclass(value, RETURNED_KINDS) and value is not qd.performance.Machine
    return not is_returned and value not in NOT_CONSTRUCTED


def test_whatever_users_call_has_an_example_that_is_run():
    wanted = {path: value for path, value in NAMES.items() if needs_an_example(value)}
    assert {"quantumdyn.sesolve", "quantumdyn.signals.DRAG"} < wanted.keys()
    examples = {path: doctest.DocTestParser().get_examples(x.__doc__) for path, x in wanted.items()}
    assert [path for path, found in examples.items() if not found] == []

    searched = {name for names in MODULES.values() for name in names}
    assert [path for path, value in wanted.items() if value.__module__ not in searched] == []
    assert not any(doctest.SKIP in x.options for found in examples.values() for x in found)
