"""Each run's validation loss against the float32 run of its seed: `compare.py FIGURE FOLDER`.

Prints a table for each of run.sh's sweeps, and draws a panel for each.
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import yaml
from matplotlib.figure import Figure

SWEEPS = {
    "vit_weights": "ViT, small updates",
    "gpt_weights": "GPT, small updates",
    "vit_operands": "ViT, float32 weights",
    "gpt_operands": "GPT, float32 weights",
}
ROUNDINGS = {False: ("to nearest", "o", "#0072b2"), True: ("stochastic", "^", "#d55e00")}
T_95 = 4.303  # Student's t for three seeds.


def name_of(precision):
    operands = precision["products"]["weights"]
    if precision["weights"] != "float32":
        return f"{precision['weights']} weights"
    if operands:
        return "fp8" if operands.startswith("float8") else operands
    return "bf16" if precision["compute"] == "bfloat16" else "fp32"


def read(sweep):
    """The summaries by format and rounding, in the order of their seeds."""
    runs = defaultdict(list)
    for path in sorted(sweep.glob("*/summary.json"), key=lambda each: int(each.parent.name)):
        summary, config = json.loads(path.read_text()), yaml.safe_load(path.with_name("config.yaml").read_text())
        if summary["status"] != "finished":
            sys.exit(f"{path.parent} is {summary['status']}.")
        runs[name_of(config["precision"]), config["precision"]["stochastic_rounding"]].append(summary)
    if {len(each) for each in runs.values()} != {3}:
        sys.exit(f"{sweep} does not have three seeds of each setting.")
    return runs


def differences(runs, key):
    return [ours["val_loss"] - exact["val_loss"] for ours, exact in zip(runs[key], runs["fp32", False])]


def print_table(runs):
    print("| Format | Rounding | Accuracy, % | Loss | Loss over `fp32`'s |\n" + "|---" * 5 + "|")
    for (name, stochastic), summaries in runs.items():
        accuracies, losses = ([each[score] for each in summaries] for score in ("val_accuracy", "val_loss"))
        paired = differences(runs, (name, stochastic))
        cells = [
            name,
            "" if name == "fp32" else ROUNDINGS[stochastic][0],
            f"{100 * statistics.mean(accuracies):.1f} ± {100 * statistics.stdev(accuracies):.1f}",
            f"{statistics.mean(losses):.3f} ± {statistics.stdev(losses):.3f}",
            ""
            if name == "fp32"
            else f"{statistics.mean(paired):+.4f} ± {T_95 * statistics.stdev(paired) / 3**0.5:.4f}",
        ]
        print("|", " | ".join(cells), "|")


def draw(axes, title, runs):
    names = list(dict.fromkeys(name for name, _ in runs if name != "fp32"))
    for stochastic, (label, marker, colour) in ROUNDINGS.items():
        points = [(place, each) for place, name in enumerate(names) for each in differences(runs, (name, stochastic))]
        places = [place + (0.12 if stochastic else -0.12) for place, _ in points]
        axes.plot(places, [each for _, each in points], marker, color=colour, alpha=0.7, label=label)
    axes.axhline(0, color="grey", linewidth=0.8)
    axes.set(title=title, xlim=(-0.6, len(names) - 0.4))
    axes.set_xticks(range(len(names)), names)


if __name__ == "__main__":
    figure_path, folder = sys.argv[1:]
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    panels = figure.subplots(1, len(SWEEPS), width_ratios=[1, 1, 2.2, 1.2])
    for axes, (name, title) in zip(panels, SWEEPS.items()):
        runs = read(Path(folder) / name)
        print(f"\n{title}\n")
        print_table(runs)
        draw(axes, title, runs)
    panels[0].set_ylabel("Validation loss over float32's")
    panels[2].legend(loc="upper left")
    figure.savefig(figure_path, dpi=100)
