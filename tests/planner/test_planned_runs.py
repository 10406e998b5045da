"""The `plan` command's inputs, and what planning does and does not do to a run."""

import json
import os
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from helpers import TINY_DATA, TINY_VIT, Run, assert_close, resume
from planned import column, own, plan

from ipu_core import backend
from ipu_core.assembly import survey as planning
from ipu_core.cli import main
from ipu_core.portable import poptorch, profiling
from ipu_core.portable.profiling import chips
from ipu_core.trainers import PopTorchTrainer

SHORT = [*TINY_DATA, "max_steps=2"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.update([tag, *dict(attributes)])

    def handle_data(self, data):
        self.text.append(data)


@pytest.fixture
def no_survey(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("out of order")

    return lambda: monkeypatch.setattr(planning, "survey", refuse)


def assert_same_bits(run, other):
    assert run.code == other.code == 0
    assert run.column("train_loss") == other.column("train_loss") != []
    assert_close(run.weights, other.weights, 0)


def test_a_folder_is_not_read_and_nothing_is_fetched_or_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    common = [*TINY_VIT, "model.pretrained=nobody/nothing", "data=folder", "data.root=nowhere"]
    assumed, counted = plan(*common), plan(*common, "--classes", "3", "data.image_size=224")
    assert "1,000 classes" in assumed["notes"][0] and "224 pixels" in assumed["notes"][1] and not counted["notes"]
    assert column(assumed, "weights_bytes")[0] - column(counted, "weights_bytes")[0] == 997 * 17 * 4
    assert plan(*common, "data.classes=[a,b,c]")["ipus"] == counted["ipus"]
    assert assumed["train_samples"] is assumed["steps"] is None
    assert not list(tmp_path.iterdir())


def test_it_counts_the_steps_that_a_run_takes(tmp_path, capsys):
    overrides = ["ipu.micro_batch=700", "ipu.replicas=2", "epochs=3", "max_steps=1", "data.val_samples=10"]
    assert main(["plan", *overrides]) == 0
    rows = capsys.readouterr().out.partition("\n\n")[0].splitlines()
    assert Run(tmp_path, *overrides).code == 0
    assert len(rows) == 4 and set(rows) < set(capsys.readouterr().out.splitlines())
    planned = plan(*overrides)
    assert [planned[key] for key in ("total_ipus", "global_batch", "steps_per_epoch", "left_out")] == [2, 1400, 4, 400]
    assert plan(*overrides, "data.train_samples=1000")["steps"] is None


@pytest.mark.parametrize("experiment", ["text", "text_module"])
def test_the_users_own_code(experiment, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2] / "experiments" / "own_model")
    (tmp_path / "text").write_text("1+1=2 " * 200)
    planned = plan(f"experiment={experiment}", f"data.file={tmp_path / 'text'}", "ipu=pipeline2")
    assert planned["verdict"] == "fits" and column(planned, "layers") == [1, 1]
    assert main(["plan", f"experiment={experiment}", "data.file=missing"]) == 2


def test_a_model_that_prints_and_needs_real_values(capsys):
    assert column(plan(*TINY_DATA, *own("Restless")), "weights_bytes") == [4 * (1200 * 8 + 2 * 64 + 80 + 16)]
    assert "Building" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ipu.chip=GC2"], "one of GC200, Bow, C600"),
        (["ipu.chip=C600", "ipu.optimizer_state=off_chip"], "no off-chip memory"),
        (["ipu.chip=C600", "ipu=pod16"], "at most 8 cards"),
        (["ipu.stagse=2"], "Did you mean ipu.stages?"),
        (["--classes", "5"], "is for data=folder"),
        (own("Branching", widths=[4]), "reads a tensor's value"),
        ([*own("Chain", widths=[4] * 4, tie=[1, 3]), "ipu=pipeline2", "ipu.layers_per_ipu=[2,1]"], "must share an IPU"),
        ([*own("Chain", widths=[4] * 4, tie=[1, 3]), "ipu=pipeline4"], "No split over 4 IPUs works"),
    ],
)
def test_refusals(arguments, message, capsys):
    assert main(["plan", "--json", *arguments]) == 2
    shown = capsys.readouterr()
    assert message in shown.err and not shown.out


@pytest.mark.parametrize("model", [[*TINY_VIT, "model.dropout=0.1"], own("Restless")])
def test_neither_the_plan_the_split_nor_the_report_changes_a_bit(model, tmp_path, no_survey):
    common = [*SHORT, *model, "ipu=pipeline2", "precision=fp16_sr"]
    planned = Run(tmp_path / "planned", *common, "ipu.report=true")
    no_survey()
    layers = sum(planned.summary["layers_per_ipu"])
    plain = Run(tmp_path / "plain", *common, f"ipu.layers_per_ipu=[{layers},0]")
    assert (planned.summary["verdict"], plain.summary["verdict"]) == ("fits", None)
    assert planned.summary["layers_per_ipu"] != plain.summary["layers_per_ipu"]
    assert_same_bits(planned, plain)


def test_a_head_that_shares_the_stems_weight_goes_back_to_ipu_0(tmp_path, capsys):
    tied = [*SHORT, "data.channels=1", "data.image_size=2", "data.classes=4", *own("Chain", widths=[4] * 3, tie=[0, 3])]
    tied += ["ipu.micro_batch=4", "ipu.gradient_accumulation=5"]
    assert_same_bits(Run(tmp_path / "one", *tied), Run(tmp_path / "two", *tied, "ipu.stages=2"))
    assert "the head back on IPU 0" in capsys.readouterr().out
    assert Run(tmp_path / "short", *tied, "ipu.stages=2", "ipu.gradient_accumulation=4").code == 2
    assert "ipu.gradient_accumulation=5 or more" in capsys.readouterr().err


def test_the_warning_and_the_gate(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(chips, "CODE_BYTES", 900 * chips.MIB)  # A model that is really too large would be slow.
    common = [*SHORT, *own("Chain", widths=[4])]
    assert Run(tmp_path / "gated", *common, "require.fits=true").code == 3
    assert "the verdict is too_large" in capsys.readouterr().err and not (tmp_path / "gated").exists()
    assert Run(tmp_path / "run", *common).code == 0
    log = (tmp_path / "run" / "train.log").read_text()
    assert "too_large: IPU 0 needs" in log and "a real IPU would not hold this run" in log
    assert resume(tmp_path / "run", "--trust-code", "require.fits=true").code == 3
    stopped = resume(tmp_path / "run", "--trust-code", "require.fits=true", "max_steps=3")
    assert (stopped.code, stopped.summary["steps"]) == (3, 2)


def test_a_model_that_cannot_be_analysed_trains_and_a_resume_keeps_its_split(tmp_path, capsys, no_survey, monkeypatch):
    common = [*SHORT, *own("Chain", widths=[64, 4, 4, 4, 4]), "ipu=pipeline2"]
    no_survey()
    assert Run(tmp_path / "gated", *common, "require.fits=true").code == 3
    run = Run(tmp_path / "run", *common, "ipu.report=true")
    assert run.code == 0 and "could not be analysed: RuntimeError: out of order" in capsys.readouterr().out
    monkeypatch.undo()
    assert run.summary["layers_per_ipu"] == [2, 2] != column(plan(*common), "layers")
    assert resume(run.folder, "--trust-code", "max_steps=3", "ipu.chip=Bow", "require.fits=true").code == 0
    assert (run.summary["layers_per_ipu"], run.summary["verdict"]) == ([2, 2], "fits")


def test_the_report(tmp_path):
    name = "<img src=x onerror=alert(1)>&amp;"
    overrides = ["experiment=lightning_pipeline", *SHORT, "ipu.micro_batch=2", "ipu.device_iterations=1"]
    assert Run(tmp_path / name, *overrides).code == 0
    page = Page(tmp_path / name / profiling.REPORT)
    text = " ".join(page.text)
    assert "svg" in page.tags and not page.tags & {"img", "script", "link", "src", "href"}
    assert name in text and "Times are this host's, not an IPU's" in text and "Not timed" not in text
    assert all(f"{each / chips.MIB:.1f}" in page.text for each in column(plan(*overrides), "total_bytes"))
    assert text.count("micro batch 8: forward") == 4


def test_on_the_sdk_we_plan_on_our_own_tracer_and_switch_on_poplars_report(tmp_path, monkeypatch):
    seen = []

    class Sdk:
        def __getattr__(self, name):
            assert name != "identity_loss"
            return getattr(poptorch, name)

    def fit(trainer, loop):
        seen.append(json.loads(os.environ["POPLAR_ENGINE_OPTIONS"]))
        raise RuntimeError("There is no IPU to go on with.")

    monkeypatch.setitem(sys.modules, "poptorch", Sdk())
    monkeypatch.setattr(backend, "_obstacle_to_ipu", lambda: None)
    monkeypatch.setattr(PopTorchTrainer, "fit", fit)
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"debug.verify": "true"}')
    run = Run(tmp_path, *SHORT, "device=ipu", "mixup_alpha=1", "ipu.report=true")
    assert (run.summary["device"], run.summary["verdict"]) == ("ipu", "fits")
    folder = str(tmp_path / "poplar_report")
    assert seen == [{"autoReport.all": "true", "autoReport.directory": folder, "debug.verify": "true"}]
    assert os.environ["POPLAR_ENGINE_OPTIONS"] == '{"debug.verify": "true"}'
