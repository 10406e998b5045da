"""The benchmarks' fairness and arithmetic, on tiny models and made-up times. Nothing here is timed."""

import contextlib
import importlib
import math
import shutil
import time
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODULES = ("banking77", "contenders", "lineups", "peak", "results", "targets", "training", "turns", "workloads")


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return types.SimpleNamespace(**{name: importlib.import_module(f"benchmarks.{name}") for name in MODULES})


def tiny(bench, kind):
    workloads, batch = bench.workloads.WORKLOADS, dict(micro_batch=2, accumulation=2)
    if kind == "vit":
        sizes = dict(layers=1, width=16, heads=2, mlp_width=32, patch_size=4, dropout=0.0)
        return workloads["vit_b16-2x8"]._replace(arguments=sizes, image_size=8, **batch)
    whole = workloads[{"gpt2": "gpt2-8x4", "bert": "bert-8x2"}[kind]]
    sizes = {"n_embd": 16} if kind == "gpt2" else {"hidden_size": 24, "intermediate_size": 32}
    return whole._replace(layers=1, config={**whole.config, **sizes}, vocabulary=50, length=8, **batch)


def first_losses(bench, contender, workload):
    losses = []

    def stepped(loss):
        losses.append(loss)
        if len(losses) == 3:
            raise EOFError

    with contextlib.suppress(EOFError):
        bench.contenders.CONTENDERS[contender](workload, stepped)
    return losses


@pytest.mark.parametrize("kind", ["gpt2", "bert", "vit"])
def test_we_and_the_stock_model_train_alike(bench, kind):
    eager, *others = (first_losses(bench, name, tiny(bench, kind)) for name in ("eager", "fp32", "hf-trainer"))
    assert eager[2] < eager[0]
    assert others == [pytest.approx(eager, rel=1e-5)] * 2


@pytest.mark.parametrize("losses", [[2.1, 2.1, 2.099], [2.0, 2.0, 2.0], [2.0, math.nan, 1.999]])
def test_other_losses_or_no_update_are_noticed(bench, losses):
    eager = [2.0, 2.0, 1.999]
    assert bench.training.losses_agree("fp32", eager, eager)
    assert not bench.training.losses_agree("fp8", losses, eager)


def test_the_flops_are_those_of_the_formula(bench):
    tokens, width, length, vocabulary = 32, 16, 8, 50
    multiply_adds = tokens * (12 * width**2 + 2 * length * width + width * vocabulary)
    assert bench.contenders.step_flops(tiny(bench, "gpt2")) == 6 * multiply_adds


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a compiler")
def test_the_peak_counts_whole_vectors(bench):
    peak, ticks = bench.peak.Peak(), iter([0, 0, 1, 1])  # A clock by which one call takes a second.
    chains = peak.flops_per_second(1, ticks.__next__) / (2 * bench.peak._STEPS * peak.vector_bits / 32)
    assert chains in (12, 24)


def test_without_a_compiler_there_is_no_peak(bench, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(bench.peak.NoPeak):
        bench.peak.Peak()


def verdicts(bench, heading, seconds, has_bfloat16=True):
    timed = {name: bench.results.Timed([each] * 3, 1, 100 * each, 1, 0) for name, each in seconds.items()}
    races = dict.fromkeys(bench.workloads.WORKLOADS, bench.results.Race(timed, 90, [100] * 3))
    sections = bench.targets.sections(races, has_bfloat16)
    (rows,) = (rows for name, rows in sections.items() if name.startswith(heading))
    return [row.verdict for row in rows]


PEERS = {"eager": 2, "tuned-eager": 1.5, "torch.compile": 1.2, "stock-bfloat16": 0.5}


@pytest.mark.parametrize(
    ("heading", "seconds", "expected"),
    [
        ("fp32 /", {**PEERS, "fp32": 0.9}, ["met"] * 4),
        ("fp32 /", {**PEERS, "fp32": 1}, ["met"] * 3 + ["missed"]),
        ("fp32 /", {"eager": 2, "tuned-eager": 2, "fp32": 1}, ["not judged: no torch.compile"] * 4),
        ("fp16_sr", {**PEERS, "fp32": 1}, ["not measured"] * 3),
        ("Or else", {**PEERS, "fp32": 1}, ["met"] * 3),
        ("Or else", {**PEERS, "fp32": 1.2}, ["missed"] * 3),
        ("Narrow", {**PEERS, "bf16": 0.4, "fp8": 0.6}, ["met", "missed"] * 3),
        ("Two", {**PEERS, "fp32": 1, "fp32-2-threads": 0.5}, ["met"] * 10),
        ("Peak", {**PEERS, "fp32": 1}, ["met"] * 2),
        ("Peak", {**PEERS, "fp32": 1.4}, ["missed"] * 2),
        ("The image", {**PEERS, "fp32": 1, "fp32-other": 0.9}, ["missed"] * 6),
        ("The image", {**PEERS, "fp32": 1}, ["not measured"]),
    ],
)
def test_the_verdicts(bench, heading, seconds, expected):
    assert verdicts(bench, heading, seconds) == expected


def test_beating_emulated_bfloat16_meets_no_target(bench):
    found = verdicts(bench, "Narrow", {**PEERS, "bf16": 0.1}, has_bfloat16=False)
    assert set(found) == {"not judged: no bfloat16 dot products"}


def test_whoever_cannot_race_has_a_reason(bench):
    entries, left_out = bench.lineups.lineup("bert-8x2", ["fp32", "keras", "fp32-2-threads"], 1, True, ROOT)
    assert [(each.name, each.checkout) for each in entries] == [("eager", None), ("fp32", None), ("fp32-other", ROOT)]
    assert list(left_out) == ["keras", "fp32-2-threads"]


def test_another_checkout_runs_its_own_code(bench, tmp_path, monkeypatch):
    (tmp_path / "ipu_core").mkdir()
    (tmp_path / "ipu_core/__init__.py").write_text("")
    (tmp_path / "ipu_core/models.py").write_text(
        "import torch\n"
        "def CNN(**sizes):\n"
        "    layer = torch.nn.Linear(784, 50, bias=False)\n"
        "    torch.nn.init.zeros_(layer.weight)\n"
        "    return torch.nn.Sequential(torch.nn.Flatten(), layer)\n"
    )
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TORCHINDUCTOR_CACHE_DIR", "TORCHINDUCTOR_COMPILE_THREADS"):
        monkeypatch.setenv(name, "1")  # So that what the runner sets is undone.
    workload = bench.workloads.WORKLOADS["cnn-16"]
    with contextlib.closing(bench.turns.Runner("eager", workload, 1, 300, time.process_time, None, tmp_path)) as runner:
        runner.take_turn(0)
    assert runner.losses == [pytest.approx(math.log(50))]


@pytest.mark.parametrize("change", [{"steps": 311}, {"train_loss": 3.0}, {"train_loss": math.nan}, {"accuracy": 0.7}])
def test_a_fast_wrong_epoch_is_noticed(bench, change):
    epoch = bench.banking77.Epoch(312, 100, 120, 1000, 2.0, 0.8)
    assert not bench.banking77.disagreement(epoch._replace(seconds=50), epoch, is_whole=True)
    assert bench.banking77.disagreement(epoch._replace(**change), epoch, is_whole=True)
