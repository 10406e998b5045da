"""What a new project holds: the files of templates/shared, those of its own template, and sample data."""

from __future__ import annotations

import importlib.metadata
import json
import string
from pathlib import Path
from typing import Callable, NamedTuple

import ipu_core
from ipu_core.config.groups import CONF

from . import sample_data

_FOLDER = Path(__file__).with_name("templates")


class Template(NamedTuple):
    summary: str
    data: Callable[[], dict[str, bytes]]
    least_accuracy: float  # For CI. Between a guess and what the seeds reach, with room for chance.
    extras: tuple[str, ...] = ()

    @property
    def brackets(self) -> str:
        return f"[{','.join(self.extras)}]" if self.extras else ""


TEMPLATES = {
    "images": Template("a CNN that classifies folders of images", sample_data.clothes, 0.9),
    "table": Template("an MLP that classifies the rows of a CSV file", sample_data.machines, 0.9, ("tables",)),
    "text": Template("a model that classifies the texts in a CSV file", sample_data.passages, 0.75, ("hf", "tables")),
    "lightning": Template("a LightningModule with its DataModule", sample_data.spirals, 0.9),
}


def project_files(name: str) -> dict[str, bytes]:
    """By their paths in the project. A file that both folders have is joined, the template's part first."""
    template = TEMPLATES[name]
    files: dict[str, bytes] = {}
    for folder in (_FOLDER / name, _FOLDER / "shared"):
        for path in folder.rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                # Packaging tools skip names that start with a dot, and git would obey a .gitignore.
                target = path.relative_to(folder).as_posix().replace("dot-", ".")
                text = string.Template(path.read_text("utf-8")).safe_substitute(least_accuracy=template.least_accuracy)
                files[target] = b"\n".join(filter(None, [files.get(target), text.encode()]))
    return {**files, **template.data(), "requirements.txt": f"{requirement(template)}\n".encode()}


def requirement(template: Template) -> str:
    """For pip, from where this copy came. By its name alone, an index might give someone else's package."""
    name, package = f"ipu-core{template.brackets}", Path(ipu_core.__file__).resolve().parent
    if CONF.parent != package:
        return f"{name} @ {package.parent.as_uri()}"  # A checkout.
    record = importlib.metadata.distribution("ipu-core").read_text("direct_url.json")
    if record is None:
        return f"{name}=={ipu_core.__version__}"
    source = json.loads(record)
    vcs, part = source.get("vcs_info"), source.get("subdirectory")
    url = f"{vcs['vcs']}+{source['url']}@{vcs['commit_id']}" if vcs else source["url"]
    return f"{name} @ {url}" + (f"#subdirectory={part}" if part else "")
