"""Draw docs/pictures/ from real runs: the README's first command and the tutorial's, at full size.

`make pictures` runs this. It ends with any line of output that the tutorial quotes and that these runs did not print.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import commands
from matplotlib.patches import Rectangle
from PIL import Image

import ipu_core
from ipu_core import pages

PICTURES = commands.ROOT / "docs/pictures"
TUTORIAL = commands.ROOT / "docs/tutorial.md"
BLUE, GREEN, RED = (pages.COLOURS[each] for each in (0, 2, 5))


def make_runs() -> list[str]:
    first_block = next(filter(None, commands.sections(commands.ROOT / "README.md")))[0]
    commands.run_command(next(commands.commands_in(first_block.text)))
    next(Path("runs").iterdir()).rename("readme")
    return commands.run_page(TUTORIAL)


def draw() -> None:
    with Image.open("readme/curves.png") as curves:  # Its first two panels, of five.
        _save_png("curves.png", curves.crop((0, 0, curves.width * 2 // 5 - 12, curves.height)))
    _copy_chart("timeline.svg", Path("runs/first/execution_report.html"), "The pipeline's timeline")
    _copy_chart("sweep.svg", Path("sweeps/formats/report.html"), "val_accuracy against precision")
    _draw_losses()
    _draw_batches(json.loads(Path("runs/layout/summary.json").read_text()), ipu_core.load("runs/layout").config["ipu"])


def _draw_losses() -> None:
    lines = {
        "first": ("float32", dict(color="#bbbbbb", linewidth=5)),
        "broken": ("float16, loss scale too high", dict(color=RED)),
        "mended": ("float16, mended", dict(color=BLUE)),
    }
    with pages.new_chart(7, 2.8, left=0.08, right=0.99, bottom=0.17, top=0.97) as axes:
        for name, (label, style) in lines.items():
            metrics = ipu_core.load(f"runs/{name}").metrics
            axes.plot(
                [each["step"] for each in metrics], [each["train_loss"] for each in metrics], label=label, **style
            )
        axes.set(xlabel="step", ylabel="training loss", ylim=(0, None))
        axes.legend(frameon=False, loc="lower left", ncols=3)
        _save_figure("float16.png", axes.figure)


def _draw_batches(summary: dict[str, Any], ipu: dict[str, int]) -> None:
    """One call of a run: each sample is a dot, on its way to the IPUs of its replica."""
    samples, accumulation, replicas = ipu["micro_batch"], ipu["gradient_accumulation"], ipu["replicas"]
    steps, stages = summary["device_iterations"], ipu["stages"]
    step_width = accumulation + 0.6
    left_of_ipus = steps * step_width + 1
    right = left_of_ipus + 2.2 * stages

    with pages.new_chart(10, 3.7, left=0, right=1, bottom=0, top=1) as axes:

        def box(x: float, y: float, width: float, height: float, colour: str, fill: str = "none") -> None:
            axes.add_patch(Rectangle((x, y), width, height, edgecolor=colour, facecolor=fill, linewidth=1.5))

        def label(x: float, y: float, text: str, colour: str = "black", **style: Any) -> None:
            axes.text(x, y, text, color=colour, **{"ha": "center", "va": "center", **style})

        def span(start: float, end: float, y: float, colour: str, style: str = "|-|,widthA=0.3,widthB=0.3") -> None:
            axes.annotate(
                "", (end, y), (start, y), arrowprops=dict(arrowstyle=style, color=colour, shrinkA=0, shrinkB=0)
            )

        for replica in range(replicas):
            label(-0.45, replica + 0.5, f"replica {replica}", ha="right")
            for step in range(steps):
                for x in (step * step_width + each for each in range(accumulation)):
                    box(x + 0.06, replica + 0.2, 0.88, 0.6, BLUE, "#e3f0f8")
                    dots = [x + 0.1 + 0.8 * (each + 0.5) / samples for each in range(samples)]
                    axes.plot(dots, [replica + 0.5] * samples, ".", color=BLUE)
            for stage, layers in enumerate(summary["layers_per_ipu"]):
                x = left_of_ipus + 2.2 * stage
                span(x - 0.55, x, replica + 0.5, "black", "->")
                box(x, replica + 0.12, 1.6, 0.76, GREEN, "#e0f4ee")
                label(x + 0.8, replica + 0.5, f"IPU {replica * stages + stage}\n{layers} layers")
        for step in range(steps):
            box(step * step_width - 0.12, 0, accumulation + 0.24, replicas, RED)
            text = f"step {step + 1}: one weight update,\nfrom a global batch of {summary['global_batch']}"
            label(step * step_width + accumulation / 2, replicas + 0.32, text, RED)

        label(0.06, -0.95, f"micro batch = {samples} samples", BLUE, ha="left", weight="bold")
        axes.plot([0.2, 0.2], [-0.8, 0.2], color=BLUE, linewidth=1)
        span(step_width, step_width + accumulation, -0.2, BLUE)
        label(step_width + accumulation / 2, -0.45, f"accumulation = {accumulation} micro batches", BLUE, weight="bold")
        span(left_of_ipus, right - 0.6, -0.2, GREEN)
        label((left_of_ipus + right - 0.6) / 2, -0.45, f"stages = {stages} parts of the model", GREEN, weight="bold")
        label((left_of_ipus + right - 0.6) / 2, replicas + 0.32, f"replicas = {replicas} copies of it", weight="bold")
        span(-0.12, steps * step_width - 0.48, replicas + 0.8, RED)
        text = f"device iterations = {steps} steps in one call from the host"
        label(steps * step_width / 2 - 0.3, replicas + 1.05, text, RED, weight="bold")
        axes.set(xlim=(-1.9, right - 0.3), ylim=(replicas + 1.35, -1.25))
        axes.set_axis_off()
        _save_figure("batches.png", axes.figure)


def _copy_chart(name: str, page: Path, description: str) -> None:
    """A chart of one of our HTML pages, as a file of its own."""
    found = re.search(rf'<svg ([^>]*aria-label="{description}".*?</svg>)', page.read_text(encoding="utf-8"), re.DOTALL)
    if not found:
        raise SystemExit(f"{page} has no chart called {description!r}.")
    width = 1.4 * float(re.findall(r'viewBox="\S+ \S+ (\S+)', found[1])[0])
    namespaces = 'xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"'
    compact = re.sub(r"\s+", " ", re.sub(r"(\.\d\d)\d{3,}", r"\1", found[1]))
    (PICTURES / name).write_text(f'<svg {namespaces} width="{width:.0f}" {compact}\n', encoding="utf-8")


def _save_figure(name: str, figure: Any) -> None:
    _save_png(name, Image.open(io.BytesIO(pages.as_file(figure, "png", dpi=110))))


def _save_png(name: str, image: Image.Image) -> None:
    image.convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(PICTURES / name, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keep the runs here. If it has them already, only draw")
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as scratch:
        os.makedirs(folder or scratch, exist_ok=True)
        os.chdir(folder or scratch)
        missing = [] if Path("readme").exists() else make_runs()
        draw()
    if missing:
        raise SystemExit(
            "\n".join([f"The pictures are drawn. Bring these lines of {TUTORIAL.name} up to date:", *missing])
        )


if __name__ == "__main__":
    main()
