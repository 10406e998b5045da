"""HTML pages from Jinja templates, with matplotlib's charts inline. They have no script and load nothing.

Both libraries are imported on first use, since most commands draw no page.
"""

from __future__ import annotations

import contextlib
import io
import warnings
from pathlib import Path
from typing import Any, Iterator
from xml.etree import ElementTree

# Text stays text: the browser draws it, and `$` starts no formula. The salt makes the ids repeat.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "axes.formatter.useoffset": False}
_TOOLTIP = "tooltip:"


def render(template: Path, **values: Any) -> str:
    """Every value is escaped, unless the template marks it `safe`."""
    import jinja2

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(template.read_text(encoding="utf-8")).render(values)


@contextlib.contextmanager
def new_chart(width: float, height: float, **margins: float) -> Iterator[Any]:
    """Give the axes of a figure of this size in inches, whatever the user's matplotlibrc says. Call `as_svg` inside."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        axes = Figure(figsize=(width, height)).subplots(gridspec_kw=margins)
        axes.spines[["top", "right"]].set_visible(False)
        yield axes


def tooltip(text: str) -> dict[str, str]:
    """Keyword arguments for an artist, which then shows `text` under the pointer."""
    return {"gid": _TOOLTIP + text}


def as_svg(axes: Any, description: str) -> str:
    """An `<svg>` element to put in a page."""
    file = io.StringIO()
    axes.figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = ElementTree.fromstring(file.getvalue())
    svg.attrib = {"viewBox": svg.attrib["viewBox"], "role": "img", "aria-label": description}
    for element in list(svg.iter()):  # HTML has no namespaces, and matplotlib no tooltips.
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.replace("{http://www.w3.org/1999/xlink}", "xlink:"): v for name, v in element.items()}
        name = element.attrib.pop("id", "") if element.tag == "g" else ""
        if name.startswith(_TOOLTIP):
            ElementTree.SubElement(element, "title").text = name[len(_TOOLTIP) :]
    return ElementTree.tostring(svg, "unicode")
