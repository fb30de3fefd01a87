"""The examples in the manual run, and their assertions hold."""

import re
from pathlib import Path

import numpy as np
import pytest

import quantumdyn as qd

ROOT = Path(__file__).parent.parent


def examples(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


# `test_gates.py` runs the page on control.
@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.name != "control.md"], ids=lambda p: p.name
)
def test_pages(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    source = "\n".join(examples(page))
    assert "assert " in source
    exec(compile(source, page.name, "exec"), {"__name__": "example"})


def test_the_guide_gives_the_order_of_wigners_axes():
    x, p = np.array([0.0, 2**0.5, 3.0]), np.array([-1.0, 0.0])
    values = qd.wigner(qd.coherent(20, 1.0), x, p)
    assert values.shape == (2, 3) and np.isclose(values[1, 1], 1 / np.pi)
    guide = (Path(__file__).parents[1] / "docs" / "migrating.md").read_text(encoding="utf-8")
    assert "is indexed [p, x]" in guide and "dynamiqs is indexed [x, p]" in guide
