"""Each float16 run against the float32 run of its seed and depth: `compare.py FIGURE SWEEP...`.

Prints a table for each sweep, and draws a panel for each.
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import yaml
from matplotlib.figure import Figure

MARKERS = {"fp32": "o", "fp16": "s", "fp16_sr": "^"}


def precision_of(settings):
    if settings["weights"] == "float32":
        return "fp32"
    return "fp16_sr" if settings["stochastic_rounding"] else "fp16"


def read(sweep):
    """The rate, and the accuracies by depth, precision and seed."""
    accuracies = defaultdict(lambda: defaultdict(dict))
    for path in Path(sweep).glob("*/summary.json"):
        summary, config = json.loads(path.read_text()), yaml.safe_load(path.with_name("config.yaml").read_text())
        if summary["status"] != "finished":
            sys.exit(f"{path.parent} is {summary['status']}.")
        by_seed = accuracies[config["model"]["layers"]][precision_of(config["precision"])]
        by_seed[config["seed"]] = summary["val_accuracy"]
    if not accuracies:
        sys.exit(f"{sweep} holds no runs.")
    return config["optimizer"]["lr"], dict(sorted(accuracies.items()))


def paired(depths, first, second):
    differences = [100 * (each[first][seed] - each[second][seed]) for each in depths for seed in each[second]]
    return f"{statistics.mean(differences):+.1f} ± {statistics.stdev(differences) / len(differences) ** 0.5:.1f}"


def print_table(accuracies):
    print("| Layers | `fp32` | `fp16` | `fp16_sr` | `fp16` - `fp32` | `fp16_sr` - `fp32` |\n" + "|---" * 6 + "|")
    for depth, runs in accuracies.items():
        percents = [[100 * each for each in runs[name].values()] for name in MARKERS]
        cells = [f"{statistics.mean(each):.1f} ± {statistics.stdev(each):.1f}" for each in percents]
        print(
            "|", " | ".join([str(depth), *cells, *(paired([runs], name, "fp32") for name in ("fp16", "fp16_sr"))]), "|"
        )
    overall = [paired(accuracies.values(), name, "fp32") for name in ("fp16", "fp16_sr")]
    print("| All | | | |", " | ".join(overall), "|\n")


def draw(axes, rate, accuracies):
    for offset, (name, marker) in zip((-0.4, 0, 0.4), MARKERS.items()):
        seeds = {depth + offset: [100 * each for each in runs[name].values()] for depth, runs in accuracies.items()}
        (line,) = axes.plot(list(seeds), list(map(statistics.mean, seeds.values())), marker=marker, label=name)
        for place, values in seeds.items():
            axes.plot([place] * len(values), values, ".", color=line.get_color(), alpha=0.5)
    axes.set(title=f"Rate {rate:g}", xlabel="Layers", xticks=list(accuracies), ylabel="Test accuracy, %")
    axes.legend()


if __name__ == "__main__":
    figure_path, *sweeps = sys.argv[1:]
    figure = Figure(figsize=(4.5 * len(sweeps), 3.6), layout="constrained")
    for number, sweep in enumerate(sweeps, 1):
        rate, accuracies = read(sweep)
        print_table(accuracies)
        draw(figure.add_subplot(1, len(sweeps), number), rate, accuracies)
    figure.savefig(figure_path, dpi=110)
