"""The site that `make docs` builds, and its generated reference of keys."""

import re
import runpy
import shutil
from pathlib import Path

import pytest
from helpers import config_of, python
from omegaconf import OmegaConf

from ipu_core.config import groups

pytest.importorskip("mkdocs")

ROOT = Path(__file__).parents[2]
KEYS = runpy.run_path(str(ROOT / "docs/tools/keys.py"))["page"]()


@pytest.fixture
def project(tmp_path):
    """Our settings and hooks, around a few pages."""
    shutil.copytree(ROOT / "docs/tools", tmp_path / "docs/tools")
    (tmp_path / "docs/tools/keys.py").write_text("def page():\n    return '# Keys'\n")
    settings = re.sub(r"(?m)^watch:.*", "", (ROOT / "mkdocs.yml").read_text()).partition("\nnav:")[0]
    files = {
        "mkdocs.yml": f"{settings}\nnav: [README.md, docs/page.md, docs/keys.md]",
        "README.md": "[page](docs/page.md#fp8--fp4)",
        "docs/page.md": "# FP8 & FP4\n[study](../experiments/study/README.md) [op](../ops/op.h)",
        "experiments/study/README.md": "![loss](loss.png) [back](../../docs/page.md)",
        "experiments/study/loss.png": "",
        "ops/op.h": "",
        "ops/unlinked.h": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_links_out_of_docs_work_on_the_site(project):
    result = python("-m", "mkdocs", "build", cwd=project)
    assert result.returncode == 0, result.stderr
    site = project / "site"
    for link in ("../experiments/study/index.html", "../ops/op.h"):
        assert f'href="{link}"' in (site / "docs/page.html").read_text(encoding="utf-8")
        assert (site / "docs" / link).is_file()
    assert (site / "experiments/study/loss.png").is_file()
    assert not (site / "ops/unlinked.h").exists()
    assert not (site / "docs/tools").exists()


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("README.md", "[gone](ops/gone.h)", "ops/gone.h"),
        ("README.md", "[gone](docs/page.md#gone)", "#gone"),
        ("docs/new.md", "# Not in the navigation", "docs/new.md"),
    ],
)
def test_the_build_is_strict(name, text, named, project):
    (project / name).write_text(text)
    result = python("-m", "mkdocs", "build", cwd=project)
    assert result.returncode == 1
    assert named in result.stderr and "strict mode" in result.stdout


def test_the_reference_has_every_option_and_key_of_conf():
    for path in groups.CONF.glob("*/*.yaml"):
        group = path.parent.name
        assert f"`{group}={path.stem}`" in KEYS
        if group not in groups.PRESETS:
            for key in OmegaConf.load(path).keys() - {"defaults", "_target_"}:
                assert re.search(rf"\| `{group}\.{key}[`.]", KEYS), (path, key)


@pytest.mark.parametrize(
    "row",
    [
        "| `epochs` | `6` | a whole number of 1 or more |",
        "| `ipu.chip` | `GC200` | one of GC200, Bow, C600 | What memory",
        "| `optimizer.momentum` | `0.9` | a float32 number from 0 to below 1 |",
        "| `ipu=replicas4` | `ipu=single` | `micro_batch=8`, `replicas=4` |",
    ],
)
def test_the_reference_joins_the_schema_and_conf(row):
    assert row in KEYS


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/from-*.md")), ids=lambda page: page.stem)
def test_the_overrides_for_newcomers_are_accepted(page):
    """Each cell of a table's right-hand column that starts with settings, but for those with a placeholder."""
    cells = re.findall(r"^\|.*\| `([a-z_.]+=[^`A-Z]*)`.*\|$", page.read_text(encoding="utf-8"), re.MULTILINE)
    assert len(cells) > 8
    for cell in cells:
        config_of("model=vit", "ipu=pipeline2", *cell.split())  # It raises what a run would refuse.
