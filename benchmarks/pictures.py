"""Pictures of saved results."""

import json
from collections import defaultdict

from matplotlib.figure import Figure


def plot_predictions(folder):
    """Predicted against measured time, for those of the model's benchmarks that are in `folder`."""
    groups = defaultdict(list)
    for path in sorted(folder.glob("predict-*.json")):
        for row in json.loads(path.read_text())["rows"]:
            if "measured s" in row:
                kind, colon, _ = row["run"].partition(":")
                label = kind if colon else f"circuit, {kind.rpartition(', ')[2]}"
                groups[label].append((row["measured s"], row["predicted s"]))
    figure = Figure(figsize=(7, 4.6), layout="constrained")
    axes = figure.subplots()
    for label, points in groups.items():
        marker = "o" if label.startswith("circuit") else "^"
        axes.loglog(*zip(*points, strict=True), marker, label=label)
    low, high = min(*axes.get_xlim(), *axes.get_ylim()), max(*axes.get_xlim(), *axes.get_ylim())
    band = [0.85 * low, 0.85 * high], [1.15 * low, 1.15 * high]
    axes.fill_between([low, high], *band, color="0.88", label="within 15%", zorder=0)
    axes.set(xlabel="measured s", ylabel="predicted s", xlim=(low, high), ylim=(low, high))
    figure.legend(loc="outside right upper", fontsize="small", frameon=False)
    figure.savefig(folder / "predictions.png", dpi=100)
