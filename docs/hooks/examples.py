"""Run the examples of a page, and collect the pictures that they save.

The tests and the site's build share this. As a script, it redraws the README's picture.
"""

import contextlib
import re
import tempfile
import warnings
from pathlib import Path

import matplotlib.pyplot as plt

import quantumdyn as qd

ROOT = Path(__file__).resolve().parents[2]
STYLE = {
    "figure.figsize": (6.0, 3.6),
    "figure.constrained_layout.use": True,
    "savefig.dpi": 130,
    "legend.frameon": False,
}
_BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)


def examples(page: Path) -> list[str]:
    """The blocks that are marked `python`. Those marked `py` are only shown."""
    return _BLOCK.findall(page.read_text(encoding="utf-8"))


def pictures_to_draw(page: Path) -> list[str]:
    """The images that a page shows and that are not in the repository."""
    shown = re.findall(r"^!\[[^]]*\]\(([^)]+)\)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [name for name in shown if not (page.parent / name).exists()]


def run(page: Path) -> dict[str, bytes]:
    """Run a page's blocks as one program in an empty folder, and return its pictures by name."""
    text, source = page.read_text(encoding="utf-8"), ""
    # Each block keeps its lines, so that a traceback shows the place in the page.
    for block in _BLOCK.finditer(text):
        source += "\n" * (text.count("\n", 0, block.start(1)) - source.count("\n")) + block[1]
    program = compile(source, page, "exec")
    plt.switch_backend("Agg")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        plt.rc_context(STYLE),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error", qd.AccuracyWarning)
        try:
            exec(program, {"__name__": "example"})
        finally:
            plt.close("all")
        return {path.name: path.read_bytes() for path in Path(folder).glob("*.png")}


if __name__ == "__main__":
    STYLE |= {"figure.figsize": (5.0, 3.0), "savefig.dpi": 90}
    for name, content in run(ROOT / "README.md").items():
        (ROOT / "docs" / name).write_bytes(content)
        print(f"wrote docs/{name}")
