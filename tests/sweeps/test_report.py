"""`ipu-core report`, on folders that are written here so that their scores are known."""

import copy
import html
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import yaml
from helpers import strict_json
from sweep_helpers import report_rows

from ipu_core.cli import main
from ipu_core.config import groups

RELEASED = Path(__file__).parents[1] / "fixtures/format1/first_release"
BASE = yaml.safe_load((RELEASED / "config.yaml").read_text())


def write_run(folder, loss=1.0, status="finished", error=None, device="cpu", recorded=(), **sections):
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump({**copy.deepcopy(BASE), **sections}, sort_keys=False))
    scores = {"train_loss": loss, "val_loss": loss, "val_accuracy": 1 / (1 + loss), "samples_per_second": 1000 * loss}
    summary = {"format": 1, "status": status, "error": error, "device": device, **scores, **dict(recorded)}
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
    assert [each.read_bytes()[:5] for each in (tmp_path / "report_figures").iterdir()] == [b"%PDF-"] * 6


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


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_charts_show_users_text_as_typed_and_take_any_score(tmp_path):
    names = {"$\\oops{$": 1e-30, "$x^2$ 猫": 3e38, "</svg><b>": 2.0}
    for number, (name, loss) in enumerate(names.items()):
        write_run(tmp_path / str(number), loss, model={"_target_": "mine.Model", "$a_$": name})
    with matplotlib.rc_context({"text.usetex": True}):
        assert main(["report", str(tmp_path), "-o", str(tmp_path)]) == 0
    page = (tmp_path / "report.html").read_text("utf-8")
    chart = re.findall("<svg.*?</svg>", page, re.DOTALL)[-1]
    shown = {html.unescape(each) for each in re.findall("<text[^>]*>([^<]*)</text>", chart)}
    assert {*names, "model.$a_$", "val_loss"} <= shown
    assert "<b>" not in page and "://" not in page
    assert all(each.startswith("#") for each in re.findall(r'(?:href="|url\()(.)', page))


def test_runs_made_from_objects_are_pooled_with_a_caution(tmp_path, capsys):
    for seed in range(2):
        write_run(tmp_path / str(seed), seed=seed, model={"_target_": "ipu_core.objects.model"})
    assert "The model of these runs came from Python objects" in rows(capsys, tmp_path)[0]["cautions"][0]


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


def resumed(*resumes):
    return {"resumes": [{"step": step, "changes": changes} for step, changes in resumes]}


@pytest.mark.parametrize(
    ("decay", "recorded", "column"),
    [
        ("cosine", resumed((50, {"optimizer.lr": [0.1, 0.01]})), {"before_resume": "optimizer.lr=0.1 until step 50"}),
        ("cosine", resumed((50, {"epochs": [1, 6]}), (40, {})), {"before_resume": "epochs=1 until step 40"}),
        ("constant", resumed((50, {"epochs": [1, 6]})), None),
        ("cosine", resumed((50, {"max_steps": [50, None], "data.workers": [0, 2]})), None),
        ("cosine", resumed((50, {"optimizer.lr": [0.1, 0.01]}), (0, {})), None),
        ("cosine", {"data": {"fingerprint": "other"}}, {"data_fingerprint": "other"}),
    ],
)
def test_runs_with_one_config_are_pooled_only_if_they_trained_alike(decay, recorded, column, tmp_path, capsys):
    schedule = {"decay": decay, "warmup_steps": 0, "total_steps": None}
    for seed in range(3):
        own = {"data": {"fingerprint": "usual"}, **(recorded if seed == 2 else {})}
        write_run(tmp_path / str(seed), loss=1.0 + seed, recorded=own, seed=seed, schedule=schedule)
    found = rows(capsys, tmp_path)
    assert [row["val_loss"]["mean"] for row in found] == ([1.5, 3.0] if column else [2.0])
    assert found[-1]["settings"] == (column or {})


@pytest.mark.parametrize(
    ("seed", "recorded", "caution"),
    [
        (2, {}, None),
        (1, {}, "2 runs have seed 1"),
        (2, {"train_loss": None}, "is from only 2 of the 3"),
        (2, {"val_loss": float("nan")}, "is from only 2 of the 3"),
        (2, {"val_samples": 7}, "validation sets differ"),
        (2, {"threads": 8}, "speeds do not compare"),
    ],
)
def test_every_form_cautions_against_a_misleading_mean(seed, recorded, caution, tmp_path, capsys):
    usual = {"val_samples": 100, "threads": 1}
    for number, own in enumerate([usual, usual, {**usual, **recorded}]):
        write_run(tmp_path / f"runs/{number}", recorded=own, seed=seed if number == 2 else number)
    assert main(["report", str(tmp_path / "runs"), "-o", str(tmp_path)]) == 0
    texts = [capsys.readouterr().out, *((tmp_path / f"report.{form}").read_text("utf-8") for form in ("md", "html"))]
    texts += [report_rows(tmp_path)[0]["cautions"], "".join(rows(capsys, tmp_path / "runs")[0]["cautions"])]
    if caution:
        assert all(caution in text for text in texts)
    else:
        assert not any("Caution" in text for text in texts) and texts[3:] == ["", ""]


def test_a_small_spread_is_not_shown_as_zero_and_a_narrow_win_says_so(tmp_path, capsys):
    for epochs, losses in enumerate([(1.0, 1.00004), (0.95, 1.15), (2.0, 2.1)], start=1):
        for seed, loss in enumerate(losses):
            write_run(tmp_path / f"{epochs}_{seed}", loss, seed=seed, epochs=epochs)
    assert main(["report", str(tmp_path)]) == 0
    lowest = "Lowest val_loss: 1.0000 ± 3e-05 with epochs=1, within a standard deviation of 1 more\n"
    assert lowest in capsys.readouterr().out


@pytest.mark.parametrize(("device", "said"), [("cpu", "an IPU emulated on cpu"), ("ipu", "IPU hardware")])
def test_every_form_says_the_device_and_the_data(device, said, tmp_path, capsys):
    recorded = {"emulated": device != "ipu", "samples": {"train": 6000, "val": 37}}
    data = {"_target_": "ipu_core.data.folder", "root": "photos"}
    write_run(tmp_path / "runs/a", device=device, recorded=recorded, data=data)
    assert main(["report", str(tmp_path / "runs"), "-o", str(tmp_path)]) == 0
    texts = [(tmp_path / f"report.{form}").read_text("utf-8") for form in ("md", "html", "csv")]
    texts += [capsys.readouterr().out, json.dumps(rows(capsys, tmp_path / "runs"))]
    for text in texts:
        assert said in text and "folder (photos, 6,000 training and 37 validation samples)" in text
        assert ("IPU emulated" in text) == (device != "ipu")
    assert report_rows(tmp_path)[0]["emulated"] == json.dumps(device != "ipu")


def test_seeds_are_pooled_whatever_their_processes(tmp_path, capsys):
    write_run(tmp_path / "0", seed=0)
    write_run(tmp_path / "1", seed=1, processes=2, recorded={"processes": 2})
    write_run(tmp_path / "2", seed=2, ipu={**BASE["ipu"], "stage_processes": 4}, recorded={"processes": 8})
    (row,) = rows(capsys, tmp_path)
    assert (row["settings"], row["val_loss"]["count"]) == ({}, 3)
    assert row["cautions"] == ["The runs had different numbers of processes, so their speeds do not compare."]


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        ("processes", {"processes": 2}),
        ("processes", {}),  # Under a launcher.
        ("ipu.stage_processes", {"ipu": {**BASE["ipu"], "stage_processes": 2}}),
    ],
)
def test_one_seed_in_several_numbers_of_processes_is_compared(key, settings, tmp_path, capsys):
    for seed in (0, 1):
        write_run(tmp_path / f"a{seed}", seed=seed)
        write_run(tmp_path / f"b{seed}", seed=seed, recorded={"processes": 2}, **settings)
    one, two = rows(capsys, tmp_path, "--baseline", f"{key}=1")
    assert (one["settings"], two["settings"], two["cautions"]) == ({key: 1}, {key: 2}, [])
    assert two["differences"]["val_loss"]["pairs"] == 2
