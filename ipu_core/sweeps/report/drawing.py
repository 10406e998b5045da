"""What the report's figures share: their colours, panels and legend, and saving each as SVG and as PDF."""

from __future__ import annotations

import colorsys
import contextlib
import math
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

from ipu_core import pages
from ipu_core.config.parse import spell
from ipu_core.sweeps.text import printable

from .comparison import Comparison, Group, label, spelled

GREY = "#999999"
_MOST_PANELS = 12
_MOST_IN_LEGEND = 40
_LONGEST_NAME = 60
_MARKERS, _DASHES = "osD^vPX<>", ("-", (0, (4, 1.2)), (0, (1.2, 1)), (0, (5, 1, 1, 1)))
# Sized for print: one panel fills a column of a two-column page.
_STYLE = {"font.size": 8, "axes.titlesize": 8, "lines.linewidth": 1.2, "lines.markersize": 4, "axes.linewidth": 0.6}
_CHARACTERS_PER_INCH = 15


class Chart(NamedTuple):
    name: str
    svg: str
    pdf: bytes
    inches: float  # Its width.


class Key:
    """What a colour stands for, in the tables and in every figure. A marker and a dash repeat it for grey print.

    That is the value of one setting if the others make a small grid, which then get a panel each. Else it is a row.
    """

    def __init__(self, comparison: Comparison) -> None:
        groups, names = comparison.groups, comparison.settings
        textual = [name for name in names if any(isinstance(each.settings.get(name), str) for each in groups)]
        chosen = list(comparison.baseline or textual[:1] or names[:1])
        self.settings = [name for name in names if name in chosen or name.partition(".")[0] in chosen]
        panels = {spelled(self.others(each)) for each in groups}
        if len(panels) > min(_MOST_PANELS, len(groups) // 2):
            self.settings = list(names)
        self._numbers = {own: n for n, own in enumerate(dict.fromkeys(spelled(self.own(each)) for each in groups))}

    def own(self, group: Group) -> dict[str, Any]:
        return {name: value for name, value in group.settings.items() if name in self.settings}

    def others(self, group: Group) -> dict[str, Any]:
        return {name: value for name, value in group.settings.items() if name not in self.settings}

    def number(self, group: Group) -> int:
        return self._numbers[spelled(self.own(group))]

    def colour(self, group: Group) -> str:
        number = self.number(group)
        if number < len(pages.COLOURS):
            return pages.COLOURS[number]
        shares = colorsys.hls_to_rgb(number * 0.382 % 1, 0.3 + number % 3 * 0.12, 0.6)
        return "#" + bytes(round(255 * each) for each in shares).hex()

    def marker(self, group: Group) -> dict[str, Any]:
        return {"color": self.colour(group), "marker": _MARKERS[self.number(group) % len(_MARKERS)], "linestyle": ""}

    def line(self, group: Group) -> dict[str, Any]:
        return {"color": self.colour(group), "linestyle": _DASHES[self.number(group) % len(_DASHES)]}

    def panels(self, groups: Iterable[Group], without: str = "") -> dict[str, list[Group]]:
        """By title."""
        panels: dict[str, list[Group]] = {}
        for group in groups:
            others = {name: value for name, value in self.others(group).items() if name != without}
            panels.setdefault("\n".join(shortened(label({k: v})) for k, v in others.items()), []).append(group)
        return panels


@contextlib.contextmanager
def new_panels(titles: Sequence[str], x_name: str, y_name: str, height: float = 2.0) -> Iterator[list[Any]]:
    """Axes with one scale, which fill their figure. The labels lie outside it, and `saved` takes them in."""
    rows = math.ceil(len(titles) / 3) if len(titles) != 4 else 2
    columns = math.ceil(len(titles) / rows)
    width, gap = {1: 2.8, 2: 2.6, 3: 1.95}[columns], 0.35 + 0.15 * max(title.count("\n") for title in titles)
    spacing = {"left": 0, "right": 1, "bottom": 0, "top": 1, "wspace": 0.15 / width, "hspace": gap / height}
    with pages.new_figure(columns * (width + 0.15) - 0.15, rows * (height + gap) - gap, _STYLE) as figure:
        grid = list(figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False, gridspec_kw=spacing).flat)
        for unused in grid[len(titles) :]:
            unused.remove()
        for number, (axes, title) in enumerate(zip(grid, titles)):
            is_lowest = number + columns >= len(titles)
            axes.set_title(title)
            axes.set_xlabel(shortened(x_name) if is_lowest else "")
            axes.set_ylabel("" if number % columns else shortened(y_name))
            axes.tick_params(labelbottom=is_lowest, width=0.6, length=2.5)
            axes.set_axisbelow(True)
        yield grid[: len(titles)]


def add_legend(figure: Any, key: Key, groups: Sequence[Group], style: Any) -> None:
    """Above the panels. `style` is `key.line` or `key.marker`."""
    from matplotlib.lines import Line2D

    shown = list({key.number(each): each for each in sorted(groups, key=key.number)}.values())
    if not key.settings or len(shown) > _MOST_IN_LEGEND:
        return
    values = ([_briefly(each.settings.get(name, "-")) for name in key.settings] for each in shown)
    # With a space, since older matplotlib leaves out an entry that starts with an underscore.
    names = [f" {shortened(', '.join(each))}" for each in values]
    fitting = max(1, int((figure.get_figwidth() + 0.5) * _CHARACTERS_PER_INCH / (max(map(len, names)) + 6)))
    title_lines = len(figure.axes[0].get_title().splitlines())
    figure.legend(
        [Line2D([], [], **style(each)) for each in shown],
        names,
        title=shortened(", ".join(key.settings)),
        ncols=math.ceil(len(shown) / math.ceil(len(shown) / fitting)),
        loc="lower center",
        bbox_to_anchor=(0.5, 1 + 0.17 * title_lines / figure.get_figheight()),
        frameon=False,
        columnspacing=1,
        handletextpad=0.2,
    )


def saved(figure: Any, name: str, description: str) -> Chart:
    box = _extent(figure)
    svg = pages.as_svg(figure, printable(description), bbox_inches=box)
    pdf = pages.as_file(figure, "pdf", bbox_inches=_extent(figure) if _spell_out(figure) else box)
    return Chart(name, svg, pdf, box.width)


def shortened(text: str, most: int = _LONGEST_NAME) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 3]}…{text[most // 3 + 1 - most :]}"


def _briefly(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else spell(value)


def _extent(figure: Any) -> Any:
    """Once for both files, since `bbox_inches="tight"` would draw each twice."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    return figure.get_tightbbox(FigureCanvasAgg(figure).get_renderer()).padded(0.06)


def _spell_out(figure: Any) -> bool:
    """Write the code of each letter that the font lacks, which a PDF would show as a box. Returns if there were any."""
    from matplotlib.text import Text

    texts = figure.findobj(Text)
    letters = {letter for text in texts for letter in text.get_text()} - {"\n"}
    codes = {ord(letter): ascii(letter)[1:-1] for letter in letters if not pages.font_has(letter)}
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)) if codes else ():
        labels = [each.get_text() for each in axis.get_ticklabels()]  # Drawing makes these again.
        if any(ord(letter) in codes for letter in "".join(labels)):
            axis.set_ticklabels([each.translate(codes) for each in labels])
    for text in texts if codes else ():
        text.set_text(text.get_text().translate(codes))
    return bool(codes)
