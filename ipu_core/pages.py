"""HTML pages from Jinja templates, with matplotlib's charts inline. They have no script and load nothing.

Both libraries are imported on first use, since most commands draw no page.
"""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from pathlib import Path
from typing import Any, Iterator, Mapping
from xml.etree import ElementTree

# Okabe and Ito's, which colour-blind readers can tell apart, and then three more.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#332288", "#882255", "#999933")
_STYLE = {
    "svg.fonttype": "none",  # Text stays text, which the browser draws.
    "svg.hashsalt": "",  # So that the ids repeat.
    "pdf.fonttype": 42,  # TrueType. Many publishers refuse the default, Type 3.
    "text.parse_math": False,  # `$` starts no formula.
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_TOOLTIP = "tooltip:"


def render(template: Path, **values: Any) -> str:
    """Every value is escaped, unless the template marks it `safe`."""
    import jinja2

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(template.read_text(encoding="utf-8")).render(values)


@contextlib.contextmanager
def new_figure(width: float, height: float, settings: Mapping[str, Any] | None = None) -> Iterator[Any]:
    """Give a figure of this size in inches, whatever the user's matplotlibrc says. Save it inside."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE, dict(settings or {})]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield Figure(figsize=(width, height))


@contextlib.contextmanager
def new_chart(width: float, height: float, **margins: float) -> Iterator[Any]:
    """Give the axes of a `new_figure`. Call `as_svg` inside."""
    with new_figure(width, height) as figure:
        yield figure.subplots(gridspec_kw=margins)


def font_has(text: str) -> bool:
    """Whether a PNG or a PDF can show it. In an SVG, the browser finds a font."""
    from matplotlib import font_manager

    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return all(font.get_char_index(ord(letter)) for letter in text)


def tooltip(text: str) -> dict[str, str]:
    """Keyword arguments for an artist, which then shows `text` under the pointer."""
    return {"gid": _TOOLTIP + text}


def as_file(figure: Any, kind: str, **saving: Any) -> bytes:
    """A "png" or a "pdf", whose bytes do not depend on the date."""
    file = io.BytesIO()
    logging.getLogger("fontTools").setLevel(logging.ERROR)  # It logs each table of a font that it embeds.
    figure.savefig(file, format=kind, metadata={"CreationDate": None} if kind == "pdf" else None, **saving)
    return file.getvalue()


def as_svg(axes: Any, description: str, **saving: Any) -> str:
    """An `<svg>` element to put in a page."""
    file = io.StringIO()
    axes.figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")), **saving)
    svg = ElementTree.fromstring(file.getvalue())
    svg.attrib = {"viewBox": svg.attrib["viewBox"], "role": "img", "aria-label": description}
    for element in list(svg.iter()):  # HTML has no namespaces, and matplotlib no tooltips.
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.replace("{http://www.w3.org/1999/xlink}", "xlink:"): v for name, v in element.items()}
        name = element.attrib.pop("id", "") if element.tag == "g" else ""
        if name.startswith(_TOOLTIP):
            ElementTree.SubElement(element, "title").text = name[len(_TOOLTIP) :]
    return ElementTree.tostring(svg, "unicode")
