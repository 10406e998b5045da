"""A report for a paper: differences from a baseline, any task's scores, colours, bands and LaTeX."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from sweep_helpers import report_rows
from test_report import rows, write_run

from ipu_core.cli import main
from ipu_core.config import groups
from ipu_core.sweeps.report import charts, tables
from ipu_core.sweeps.report.baseline import with_baseline
from ipu_core.sweeps.report.comparison import compare
from ipu_core.sweeps.report.drawing import Key
from ipu_core.sweeps.report.estimates import difference_of
from ipu_core.sweeps.report.latex import as_latex
from ipu_core.sweeps.results import find_jobs, result_of

PRECISIONS = groups.shipped_options("precision")


def write_grid(folder, losses, diverged=()):
    """`losses` by precision, epochs and seed. The folders are shuffled, so that only the seed can pair two runs."""
    for number, (place, loss) in zip(np.random.RandomState(0).permutation(losses.size), np.ndenumerate(losses)):
        settings = {"precision": PRECISIONS[("fp32", "fp16")[place[0]]], "epochs": place[1] + 1, "seed": place[2]}
        write_run(folder / str(number), float(loss), "diverged" if place in diverged else "finished", **settings)


def paired_test(own, baseline):
    stats = pytest.importorskip("scipy.stats")
    low, high = stats.t.interval(0.95, len(own) - 1, np.mean(own - baseline), stats.sem(own - baseline))
    assert (low > 0 or high < 0) == (stats.ttest_rel(own, baseline).pvalue < 0.05)
    return pytest.approx([np.mean(own - baseline), low, high, len(own)], rel=1e-7)


@pytest.mark.parametrize("pairs", [*range(2, 12), 30, 101, 10_000])
def test_the_interval_is_scipys(pairs):
    own, baseline = np.random.RandomState(pairs).normal(size=(2, pairs))
    assert list(difference_of((own - baseline).tolist())) == paired_test(own, baseline)


def test_each_row_is_paired_with_its_own_baseline_seed_by_seed(tmp_path, capsys):
    random = np.random.RandomState(1)
    losses = random.uniform(1, 2, (1, 2, 4)) + random.normal([[[0]], [[0.02]]], 0.002, (2, 2, 4))
    write_grid(tmp_path / "runs", losses, diverged=[(0, 1, 0)])
    arguments = [tmp_path / "runs", "--baseline", "precision=fp32", "--scores", "val_loss", "-o", tmp_path]
    for row, line in zip(rows(capsys, *arguments), report_rows(tmp_path)):
        epochs = row["settings"]["epochs"]
        if row["settings"]["precision"] == "fp32":
            assert (row["is_baseline"], row["differences"], line["val_loss_difference_mean"]) == (True, {}, "")
            continue
        expected = paired_test(*losses[::-1, epochs - 1, epochs - 1 :])
        assert row["baseline"] == {"precision": "fp32", "epochs": epochs}
        assert list(row["differences"]["val_loss"].values()) == expected
        assert [float(line[f"val_loss_difference_{part}"]) for part in ("mean", "low", "high", "pairs")] == expected
        assert ("Only 3 of 4 seeds" in line["cautions"]) == (epochs == 2)
        mean, low, high, _ = expected.expected
        assert rf"${mean:+.4f}\;[{low:+.4f}, {high:+.4f}]^{{*}}$" in (tmp_path / "report.tex").read_text("utf-8")
    figure = tmp_path / "report_figures/difference_val_loss.pdf"
    assert b"/Type3" not in figure.read_bytes()
    rows(capsys, tmp_path / "runs", "--scores", "train_loss", "-o", tmp_path, "--overwrite")
    assert not figure.exists()
    found = rows(capsys, tmp_path / "runs", "--baseline", "precision=fp32", "--baseline", "epochs=1e0")
    assert [row["baseline"] for row in found].count({"precision": "fp32", "epochs": 1}) == 3


def test_an_option_is_found_by_its_keys_and_a_repeated_seed_is_one_pair(tmp_path, capsys):
    for number, (compute, seed, loss) in enumerate([("float32", 0, 1.0), ("float16", 0, 2.0), ("float16", 0, 4.0)]):
        write_run(tmp_path / str(number), loss, seed=seed, precision={**PRECISIONS["fp32"], "compute": compute})
    differences = rows(capsys, tmp_path, "--baseline", "precision=fp32")[1]["differences"]
    assert differences["val_loss"] == {"mean": 2.0, "low": None, "high": None, "pairs": 1}


def test_a_baseline_that_compares_nothing_is_refused(tmp_path, capsys):
    for number, precision in enumerate(("fp32", "fp16")):
        write_run(tmp_path / str(number), precision=PRECISIONS[precision], epochs=number + 1)
    for option, value, message in (
        ("--baseline", "fp32", "takes KEY=VALUE"),
        ("--baseline", "precision=fp64", "precision=fp32,fp16"),
        ("--baseline", "seed=0", "do not differ in seed"),
        ("--baseline", "precision=fp32", "nothing to compare"),
        ("--scores", "val_los", "Did you mean val_loss?"),
    ):
        assert main(["report", str(tmp_path), option, value]) == 2
        assert message in capsys.readouterr().err


def test_rows_are_ranked_by_any_validation_score_and_never_by_a_test_score(tmp_path, capsys):
    for epochs in (1, 2):
        scores = {"val_accuracy": None, "val_rmse": epochs, "val_r2": epochs / 4, "val_perplexity": 1e200 * epochs}
        others = {"val_auroc": float("nan"), "val_mine": epochs, "test_rmse": 9.0 - epochs, "test_samples": 5}
        for seed in (0, 1):
            write_run(tmp_path / f"{epochs}_{seed}", recorded={**scores, **others}, epochs=epochs, seed=seed)
    assert main(["report", str(tmp_path)]) == 0
    said = capsys.readouterr().out
    assert set(re.findall(r"(\w+est \w+): .* with epochs=(\d)", said)) == {
        *(("Lowest val_loss", "1"), ("Lowest val_rmse", "1"), ("Lowest val_perplexity", "1"), ("Highest val_r2", "2"))
    }
    assert "test_rmse" in said and "8.0000 ± 0.0000" in said and "accuracy" not in said and "auroc" not in said
    assert [row["test_rmse"]["mean"] for row in rows(capsys, tmp_path)] == [8, 7]


def test_losses_that_measure_different_things_are_not_ranked(tmp_path, capsys):
    for number, smoothing in enumerate((0.1, 0.2)):
        write_run(tmp_path / str(number), 1.0 + number, task={"_target_": "my.task", "label_smoothing": smoothing})
    assert main(["report", str(tmp_path)]) == 0
    said = capsys.readouterr().out
    assert "Highest val_accuracy" in said and "Lowest" not in said and "depends on task.label_smoothing" in said


def test_a_curve_is_the_mean_in_a_band_and_a_colour_is_one_precision_in_every_figure(tmp_path, monkeypatch):
    losses = np.random.RandomState(2).uniform(1, 2, (2, 2, 3))
    write_grid(tmp_path, losses, diverged=[(1, 0, 2)])
    for path in tmp_path.iterdir():
        loss = json.loads((path / "summary.json").read_text())["val_loss"]
        (path / "metrics.jsonl").write_text("".join(f'{{"step": {n}, "val_loss": {n * loss}}}\n' for n in (1, 2)))
    comparison = compare([result_of(job) for job in find_jobs(tmp_path)]).showing(["val_loss"])
    monkeypatch.setattr(charts, "saved", lambda figure, *_: figure)
    key = Key(comparison)
    (curves,), others = charts.learning_curves(comparison, key), list(charts.scores_against_settings(comparison, key))
    lines = [line for figure in (curves, *others) for axes in figure.axes for line in axes.lines if line.get_gid()]
    colours = {(re.search(r"precision=(\w+)", line.get_gid())[1], line.get_color()) for line in lines}
    assert len(others) == 2 and len(colours) == len(dict(colours)) == len({colour for _, colour in colours}) == 2
    (axes,) = (axes for axes in curves.axes if axes.get_title() == "epochs=1")
    alone, mean = (line.get_ydata() for line in axes.lines if "fp16" in line.get_gid())
    kept = losses[1, 0, :2]
    assert [*alone, *mean] == pytest.approx([losses[1, 0, 2], 2 * losses[1, 0, 2], kept.mean(), 2 * kept.mean()])
    tops = [band.get_paths()[0].vertices[:, 1].max() for band in axes.collections]
    assert sorted(tops) == pytest.approx(sorted(2 * (each.mean() + each.std(ddof=1)) for each in (kept, losses[0, 0])))


def test_users_text_stays_text_in_latex(tmp_path, capsys):
    texts = [r"\input{none}", "[a] 5% & #1", "*$x^2$ ~ <b>|", "a--b ^^5c", "é"]
    for number, text in enumerate(texts):
        model = {"_target_": "mine.Model", "a_}": text}
        write_run(tmp_path / f"runs/{number}", 10.0 ** (-3 * number), model=model, error=text)
    rows(capsys, tmp_path / "runs", "--baseline", "model.a_}=é", "--scores", "val_loss", "-o", tmp_path)
    source = (tmp_path / "report.tex").read_text("utf-8")
    assert r"\input" not in source and "^^" not in source and r"{[}a{]} 5\% \& \#1 & " in source
    assert r"$1\times10^{-6}$" in source
    if shutil.which("pdflatex") and shutil.which("pdftotext"):
        preamble = r"\documentclass{article}\usepackage{booktabs}"
        (tmp_path / "paper.tex").write_text(preamble + r"\begin{document}\input{report}\end{document}")
        subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
        shown = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], cwd=tmp_path, encoding="utf-8")
        assert all(each in shown for each in (texts[0], texts[1], "<b>|", "a--b"))


def test_scores_that_are_equal_in_every_pair_are_called_tied(tmp_path):
    write_grid(tmp_path, np.array([[[1.0, 1.5]], [[1.0, 1.5]]]))
    comparison = with_baseline(compare([result_of(job) for job in find_jobs(tmp_path)]), ["precision=fp32"])
    assert re.search(r"^fp16 +2 +tied +tied +tied$", tables.as_terminal(comparison), re.MULTILINE)
    assert r"& tied & tied & tied \\" in as_latex(comparison)
