"""Everything that is imported is declared, and a missing extra is named."""

import ast
import runpy
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import quantumdyn as qd
from quantumdyn.cli import main

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FOR_USERS = ("plot", "xarray", "jobs", "dask", "qasm", "qutip")
# Where a module's name is not its package's.
PACKAGES = {"PIL": "pillow", "IPython": "ipython"}


def declared(*extras):
    texts = [text for extra in extras for text in PROJECT["optional-dependencies"][extra]]
    found = {r.name: r for r in map(Requirement, [*PROJECT["dependencies"], *texts])}
    return {name: r for name, r in found.items() if name != "quantumdyn"}


def imported(file, nodes=ast.walk):
    for node in nodes(ast.parse(file.read_text(encoding="utf-8"))):
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and not node.level:
            modules = [node.module]
        for name in {module.partition(".")[0] for module in modules} - sys.stdlib_module_names:
            if name != "quantumdyn":
                yield PACKAGES.get(name, name)


@pytest.mark.medium
def test_every_imported_package_is_declared_with_a_bound_that_ci_tries():
    files, known = list((ROOT / "quantumdyn").rglob("*.py")), declared(*FOR_USERS)
    used = {name for file in files for name in imported(file)}
    assert {"jax", "scipy", "zarr"} <= used <= set(known)
    pins = runpy.run_path(ROOT / ".ci/lowest.py")["pins"]
    tried = set(pins([*PROJECT["dependencies"], "quantumdyn[test]"]))
    assert {f"{name}{r.specifier}".replace(">=", "==") for name, r in known.items()} <= tried


@pytest.mark.medium
def test_an_extra_is_imported_only_when_it_is_used():
    # The OpenQASM reader's own modules are imported on first use.
    files = [f for f in (ROOT / "quantumdyn").rglob("*.py") if f.parent.name != "qasm"]
    at_once = {name for file in files for name in imported(file, lambda module: module.body)}
    assert at_once <= set(declared())


@pytest.mark.medium
def test_the_tests_declare_what_they_import():
    files = list((ROOT / "tests").glob("*.py"))
    used = {name for file in files for name in imported(file)} - {file.stem for file in files}
    assert used - {"benchmarks", "docs"} <= set(declared(*FOR_USERS, "test"))


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("zarr", "jobs", lambda out: qd.Job.inspect(out)),
        ("filelock", "jobs", lambda out: qd.Job(lambda x: x, {"x": [1.0]}).run(out)),
        ("xarray", "xarray", lambda out: qd.sweep(lambda x: x, {"x": [1.0]}).to_xarray()),
        ("matplotlib", "plot", lambda out: qd.plot.sweep(qd.sweep(lambda x: x, {"x": [1.0, 2]}))),
        ("openqasm3.parser", "qasm", lambda out: qd.circuits.from_qasm("qreg q[1];")),
    ],
)
def test_a_missing_extra_is_named(module, extra, use, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"`{extra}` extra"):
        use(tmp_path / "out.zarr")


def test_ci_runs_every_command(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    commands = capsys.readouterr().out.partition("{")[2].partition("}")[0].split(",")
    script = (ROOT / ".ci/commands").read_text()
    assert len(commands) > 5 and all(f" {command} " in script for command in commands)
