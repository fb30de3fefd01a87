"""The notebooks run, their assertions hold, and they are stored with their pictures."""

import json
import os
import sys
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", [])]


def has_pictures(notebook):
    return any("image/png" in output.get("data", {}) for output in outputs(notebook))


@each_notebook
def test_it_is_stored_with_pictures_and_no_complaints(path):
    notebook = json.loads(path.read_text(encoding="utf-8"))
    code = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert any("assert " in line for cell in code for line in cell["source"])
    assert has_pictures(notebook)
    for output in outputs(notebook):
        assert output["output_type"] != "error" and output.get("name") != "stderr"
    assert notebook["metadata"]["kernelspec"]["name"] == "python3"
    assert path.stat().st_size < 600_000


@pytest.mark.notebook
@each_notebook
def test_it_runs(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    # A kernel of our own, since the user's "python3" may belong to another environment.
    kernel = tmp_path / "jupyter" / "kernels" / "under-test"
    kernel.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": argv, "display_name": kernel.name, "language": "python"}
    (kernel / "kernel.json").write_text(json.dumps(spec))
    monkeypatch.setenv("JUPYTER_PATH", os.fspath(tmp_path / "jupyter"))
    monkeypatch.setenv("IPYTHONDIR", os.fspath(tmp_path / "ipython"))
    # Compile as for a user, and draw into the notebook.
    for name in ("XLA_FLAGS", "MPLBACKEND"):
        monkeypatch.delenv(name, raising=False)

    notebook = nbformat.read(path, as_version=4)
    client = nbclient.NotebookClient(notebook, kernel_name=kernel.name, timeout=600)
    client.execute(cwd=os.fspath(tmp_path))
    assert has_pictures(notebook)
    complaints = "".join(x["text"] for x in outputs(notebook) if x.get("name") == "stderr")
    assert "AccuracyWarning" not in complaints
