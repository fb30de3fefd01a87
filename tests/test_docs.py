"""The examples in the manual run, and their assertions hold."""

from pathlib import Path

import numpy as np
import pytest

import quantumdyn as qd
from docs.hooks.examples import examples, pictures_to_draw, run

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for pattern in ("README.md", "CONTRIBUTING.md", "docs/*.md", "docs/tasks/*.md")
    for page in sorted(ROOT.glob(pattern))
    if examples(page)
]
# The site's build runs the pages with pictures, and `test_gates.py` the page on control.
RUN_HERE = [page for page in PAGES if not pictures_to_draw(page) and page.name != "control.md"]


def test_every_page_with_examples_asserts_something():
    assert [page.name for page in PAGES if "assert " not in "".join(examples(page))] == []


@pytest.mark.medium
@pytest.mark.parametrize("page", RUN_HERE, ids=lambda p: p.name)
def test_pages(page):
    run(page)


def test_a_page_gives_the_pictures_that_are_not_committed(tmp_path):
    page = tmp_path / "page.md"
    (tmp_path / "kept.png").touch()
    blocks = ["import matplotlib.pyplot as plt", "plt.plot([0, 1]); plt.savefig('line.png')"]
    text = "".join(f"```python\n{block}\n```\n" for block in blocks)
    page.write_text(text + "```py\n1 / 0\n```\n![A line](line.png)\n\n![Kept](kept.png)\n")
    assert pictures_to_draw(page) == ["line.png"]
    assert run(page)["line.png"].startswith(b"\x89PNG") and not (tmp_path / "line.png").exists()


def test_the_guide_gives_the_order_of_wigners_axes():
    x, p = np.array([0.0, 2**0.5, 3.0]), np.array([-1.0, 0.0])
    values = qd.wigner(qd.coherent(20, 1.0), x, p)
    assert values.shape == (2, 3) and np.isclose(values[1, 1], 1 / np.pi)
    guide = (Path(__file__).parents[1] / "docs" / "migrating.md").read_text(encoding="utf-8")
    assert "is indexed [p, x]" in guide and "dynamiqs is indexed [x, p]" in guide
