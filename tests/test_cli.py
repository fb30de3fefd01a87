import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

import quantumdyn as qd
from quantumdyn.cli import main


def test_the_demo_checks_itself_and_saves_a_picture(tmp_path, capsys):
    picture = tmp_path / "chevron.png"
    assert main(["demo", "--points", "21", "--out", str(picture)]) == 0
    printed = capsys.readouterr().out
    assert 0 < float(re.search(r"closed form: (\S+)", printed)[1]) < 1e-8
    assert "441 of 441" in printed and "points/s" in printed
    assert picture.read_bytes().startswith(b"\x89PNG")

    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--points", "21", "--out", str(tmp_path / "missing" / "chevron.png")])
    assert "missing" in capsys.readouterr().err


def test_commands_follow_the_precision_in_force(tmp_path, capsys, single, monkeypatch):
    """Which is single when JAX_ENABLE_X64 is off."""
    assert main(["demo", "--points", "5", "--out", str(tmp_path / "chevron.png")]) == 0
    assert "single precision" in capsys.readouterr().out

    asked = []

    def device_check(device, *, precision, **options):
        asked.append(precision)
        return SimpleNamespace(ok=True)

    monkeypatch.setattr("quantumdyn.cli.device_check", device_check)
    assert main(["verify"]) == main(["verify", "--precision", "double"]) == 0
    assert asked == ["single", "double"]


@pytest.mark.medium
@pytest.mark.parametrize(
    ("options", "dtype"), [([], "float32"), (["--precision", "double"], "float64")]
)
def test_a_job_heeds_jax_enable_x64_unless_told_otherwise(tmp_path, options, dtype):
    (tmp_path / "job.py").write_text(
        "import quantumdyn as qd\njob = qd.Job(lambda x: x, {'x': [1.0]})"
    )
    arguments = ["run", "job.py", "--out", "out.zarr", "--cache", "cache", "--quiet", *options]
    subprocess.run(
        [sys.executable, "-m", "quantumdyn", *arguments],
        cwd=tmp_path,
        env=os.environ | {"JAX_ENABLE_X64": "0"},
        check=True,
    )
    assert qd.Job.load(tmp_path / "out.zarr")["value"].dtype == dtype
