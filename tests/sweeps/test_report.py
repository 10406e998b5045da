"""`ipu-core report`, on folders that are written here so that their scores are known."""

import copy
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import strict_json
from sweep_helpers import report_rows

from ipu_core.cli import main
from ipu_core.config import groups

RELEASED = Path(__file__).parents[1] / "fixtures/format1/first_release"
BASE = yaml.safe_load((RELEASED / "config.yaml").read_text())


def write_run(folder, loss=1.0, status="finished", error=None, device="cpu", **sections):
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump({**copy.deepcopy(BASE), **sections}, sort_keys=False))
    scores = {"train_loss": loss, "val_loss": loss, "val_accuracy": 1 / (1 + loss), "samples_per_second": 1000 * loss}
    summary = {"format": 1, "status": status, "error": error, "device": device, **scores}
    (folder / "summary.json").write_text(json.dumps(summary))
    lines = [{"step": step, "train_loss": loss + 9 / step, "val_loss": loss + 8 / step} for step in range(1, 300)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 3')


def rows(capsys, *arguments):
    assert main(["report", "--json", *map(str, arguments)]) == 0
    return strict_json(capsys.readouterr().out)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], {}, []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(attributes)

    def handle_data(self, data):
        self.texts.append(data)


def test_seeds_are_pooled_and_groups_are_named_by_what_differs(tmp_path, capsys):
    cells = [(precision, layers) for precision in ("fp32", "fp16", "fp16_sr") for layers in (8, 14)]
    losses = np.random.RandomState(0).uniform(0.5, 2, (len(cells), 3))
    for (cell, seed), loss in np.ndenumerate(losses):
        precision, layers = cells[cell]
        write_run(
            tmp_path / f"runs/{3 * cell + seed}",
            float(loss),
            "diverged" if (cell, seed) == (2, 2) else "finished",
            seed=seed,
            precision=groups.shipped_options("precision")[precision],
            model={"_target_": "ipu_core.models.ResNet", "layers": layers},
        )
    found = rows(capsys, tmp_path / "runs", tmp_path / "runs/0", "-o", tmp_path)
    assert [row["settings"] for row in found] == [{"precision": p, "model.layers": n} for p, n in cells]
    for cell, (row, line) in enumerate(zip(found, report_rows(tmp_path))):
        kept = losses[cell, :2] if cell == 2 else losses[cell]
        expected = pytest.approx([kept.mean(), kept.std(ddof=1)])
        assert [row["val_loss"]["mean"], row["val_loss"]["std"]] == expected
        assert [float(line["val_loss_mean"]), float(line["val_loss_std"])] == expected
    assert found[2]["statuses"] == {"finished": 2, "diverged": 1}
    best = cells[int(np.argmin([row["val_loss"]["mean"] for row in found]))]
    lowest = next(line for line in (tmp_path / "report.md").read_text("utf-8").splitlines() if "Lowest" in line)
    assert f"precision={best[0]}" in lowest and f"layers={best[1]}" in lowest
    assert Page(tmp_path / "report.html").tags.count("svg") == 2 + 2 * 2  # Curves, and scores times settings.


def test_a_released_run_joins_a_newer_one_but_not_one_from_another_device(tmp_path, capsys):
    shutil.copytree(RELEASED, tmp_path / "a")
    write_run(tmp_path / "b", seed=5, mixup_alpha=0, checkpoint={"keep": 3}, sweep={"jobs": 4})
    assert [(row["settings"], len(row["runs"])) for row in rows(capsys, tmp_path)] == [({}, 2)]
    write_run(tmp_path / "c", device="ipu")
    assert [row["settings"] for row in rows(capsys, tmp_path)] == [{"device": "cpu"}, {"device": "ipu"}]


def test_users_text_stays_text(tmp_path, capsys):
    texts = ["<script>alert(1)</script>", '"><img src=x onerror=y>', "=1+1", "@A1", "-2+3", "a|b [c](d)", "\x1b[2J\n"]
    for number, text in enumerate(texts):
        write_run(tmp_path / f"{number}<b>", model={"_target_": "mine.Model", "=<i>": text})
    write_run(tmp_path / "bad", status="failed", error=texts[0], model={"_target_": "mine.Model", "=<i>": -1.5})
    assert main(["report", str(tmp_path), "-o", str(tmp_path)]) == 0
    assert "\x1b" not in capsys.readouterr().out
    page = Page(tmp_path / "report.html")
    assert not {"script", "img", "b", "i"} & set(page.tags) and not {"src", "href", "onerror"} & set(page.attributes)
    assert set(texts[:-1]) <= set(page.texts)
    assert [row["model.=<i>"] for row in report_rows(tmp_path)][2:] == [
        *("'=1+1", "'@A1", "'-2+3", "a|b [c](d)", "\\x1b[2J ", "-1.5")
    ]
    markdown = (tmp_path / "report.md").read_text("utf-8")
    assert "<" not in markdown and r"a\|b \[c\](d)" in markdown


def test_a_damaged_run_is_listed_and_bad_arguments_are_refused(tmp_path, capsys):
    write_run(tmp_path / "runs/a")
    write_run(tmp_path / "runs/b")
    (tmp_path / "runs/b/summary.json").write_text("{")
    (tmp_path / "empty").mkdir()
    runs = str(tmp_path / "runs")
    assert [row["statuses"] for row in rows(capsys, runs, "-o", runs)] == [{"finished": 1}, {"unreadable": 1}]
    for arguments, message in (
        ([runs, str(tmp_path / "empty")], "holds no run"),
        ([str(tmp_path / "none")], "is no folder"),
        ([runs, "-o", runs], "--overwrite"),
        ([runs, "-o", f"{runs}/out.html"], "takes a folder"),
    ):
        assert main(["report", *arguments]) == 2
        assert message in capsys.readouterr().err
