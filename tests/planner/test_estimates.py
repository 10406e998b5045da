"""The planner's figures, against real tensors, arithmetic by hand and brute force."""

import dataclasses
import itertools
import math
import random
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import yaml
from helpers import TINY_DATA, TINY_VIT, Run, batch, mlp, options
from planned import MIB, column, own, plan
from safetensors.torch import load_file

from ipu_core.cli import main
from ipu_core.cli import plan as plan_command
from ipu_core.config import InputError
from ipu_core.models import ViT
from ipu_core.planner import advice
from ipu_core.planner.search import best_split
from ipu_core.portable import poptorch, profiling
from ipu_core.portable.profiling import schedule
from ipu_core.training.dry_run import DryRun

STUDY = Path(__file__).parents[2] / "experiments" / "published_configurations"
ROWS = yaml.safe_load((STUDY / "rows.yaml").read_text())
MARKS = {"misjudged": pytest.mark.long}
CASES = [pytest.param(kind, name, marks=MARKS.get(kind, ())) for kind in ROWS for name in ROWS[kind]]
SMALL = ["data=synthetic", "data.channels=1", "data.image_size=4"]


def size(tensors):
    return sum(each.numel() * each.element_size() for each in tensors)


def splits(layers, ipus):
    return [list(each) for each in itertools.product(range(layers + 1), repeat=ipus) if sum(each) == layers]


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_the_published_configurations(kind, name, monkeypatch):
    if "ViT" not in name:
        pytest.importorskip("transformers")
    monkeypatch.chdir(STUDY)
    monkeypatch.setattr(advice, "remedies", lambda *_: [])  # They are slow to find, and not in the table.
    planned = plan(*ROWS[kind][name].split())
    assert planned["verdict"] in (("fits", "tight") if kind == "published" else ("too_large",))
    page = (STUDY.parents[1] / "docs" / "planner.md").read_text(encoding="utf-8")
    (row,) = [line.strip("| ").split(" | ") for line in page.splitlines() if line.startswith(f"| {name} |")]
    assert (row[1], row[3]) == (str(column(planned, "layers"))[1:-1], f"`{planned['verdict']}`")
    # The table is for transformers 5. Version 4 writes its attention with other operations.
    margin = 1 if "ViT" not in name and version("transformers").startswith("4.") else 0
    shares = [round(100 * each / planned["capacity_bytes"]) for each in column(planned, "total_bytes")]
    assert shares == pytest.approx(list(map(int, row[2].split(", "))), abs=margin)


@pytest.mark.parametrize(
    ("overrides", "accumulator_bytes"),
    [
        (["model=cnn", "ipu=pipeline2", "precision=fp16", "precision.momentum=float16"], 4),
        ([*TINY_VIT, "model.freeze=true", "optimizer=sgd", "precision=mixed", "precision.accumulators=float16"], 2),
    ],
)
def test_weights_and_state_are_those_of_a_real_run(overrides, accumulator_bytes, tmp_path):
    overrides = [*TINY_DATA, *overrides, "ipu.gradient_accumulation=3", "max_steps=1"]
    planned, run = plan(*overrides), Run(tmp_path, *overrides)
    (file,) = (each for each in tmp_path.glob("checkpoints/*/*.safetensors") if each.name != "model.safetensors")
    state = {name: value for name, value in load_file(file).items() if "Accl" in name}
    trained = {name.partition("___")[2]: value.numel() for name, value in state.items()}
    buffers = [value.float() for name, value in run.weights.items() if "running" in name or "tracked" in name]
    weights = [value for name, value in run.weights.items() if "running" not in name and "tracked" not in name]
    assert sum(column(planned, "weights_bytes")) == size(weights)
    assert sum(column(planned, "buffers_bytes")) == size(buffers)
    assert sum(column(planned, "optimizer_state_bytes")) == size(state.values()) > 0
    assert sum(column(planned, "accumulators_bytes")) == accumulator_bytes * sum(trained.values())
    assert (run.summary["verdict"], run.summary["layers_per_ipu"]) == ("fits", column(planned, "layers"))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (poptorch.optim.SGD, {}),
        (poptorch.optim.SGD, {"momentum": 0.0}),
        (poptorch.optim.SGD, {"momentum": 0.9, "use_combined_accum": True}),
        (poptorch.optim.RMSprop, {}),
        (poptorch.optim.RMSprop, {"centered": True, "momentum": 0.5}),
        (poptorch.optim.LAMB, {"first_order_momentum_accum_type": torch.half}),
    ],
)
def test_each_optimisers_state(kind, settings):
    model = mlp()
    optimizer = kind(model.parameters(), lr=0.1, **settings)
    executor = poptorch.trainingModel(model, options(), optimizer)
    executor(*batch(2))
    storage = profiling.optimizer_storage(optimizer)
    expected = size(value for name, value in executor._device_state().items() if "Accl" in name)
    assert sum(each.numel() * sum(storage[id(each)].states) for each in model.parameters()) == expected


def test_sharded_and_off_chip_state():
    common = [*SMALL, *own("Chain", widths=[128, 64, 16]), "ipu.replicas=3"]
    small, large = 16 * 128 + 64 * 16 + 16 * 10, 128 * 64  # Only the latter has the 8,192 elements to be sharded.
    for overrides, expected in {
        "": 8 * (small + large),
        "ipu.optimizer_sharding=true": 8 * (small + math.ceil(large / 3)),
        "ipu.optimizer_state=off_chip": 4 * large,
    }.items():
        planned = plan(*common, *overrides.split())
        assert column(planned, "optimizer_state_bytes") == [expected]
        assert column(planned, "accumulators_bytes") == [0]


@pytest.mark.parametrize(
    ("overrides", "depths", "widths_kept"),
    [
        ([], (5, 3), (0, 30)),
        (["ipu.recomputation=layers"], (5, 3), (0, 30 + 40)),
        (["trainer=tensorflow"], (4, 2), None),
        (["trainer=tensorflow", "ipu.gradient_accumulation=9"], (2, 1), None),
    ],
)
def test_the_stash_is_its_depth_times_what_is_kept(overrides, depths, widths_kept):
    model = own("Chain", widths=[20, 30, 40, 50, 60]) if widths_kept else [*TINY_VIT, "model.layers=4"]
    layout = ["ipu.stages=3", "ipu.layers_per_ipu=[1,2,1]", "ipu.gradient_accumulation=6", "ipu.micro_batch=7"]
    planned = plan(*SMALL, *model, *layout, "precision=fp16", *overrides)
    kept = widths_kept[1] if widths_kept else 17 * 16
    assert column(planned, "stash_bytes") == [depths[0] * 7 * 16, depths[1] * 7 * kept * 2, 0]
    assert ("PyTorch version" in str(planned["notes"])) == (not widths_kept)


def test_live_activations_hold_what_autograd_saves():
    overrides = ["model=vit", "data=synthetic", "ipu.micro_batch=16"]
    model, saved = ViT(3, 32, 10), {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(torch.zeros(16, 3, 32, 32))
    least = sum(saved.values()) - size(each for each in model.parameters() if each.data_ptr() in saved)
    assert least <= column(plan(*overrides), "activations_bytes")[0] <= 1.1 * least


@pytest.mark.parametrize(("chip", "precision", "rate"), [("GC200", "fp32", 62.5), ("Bow", "fp16", 350)])
def test_work_is_the_matmuls_at_the_chips_rate(chip, precision, rate):
    layout = ["ipu=pipeline2", "ipu.layers_per_ipu=[1,1]", f"ipu.chip={chip}", f"precision={precision}"]
    layout.append("ipu.memory_proportion=0.05")  # So that it fits, and no time goes on remedies.
    planned = plan(*SMALL, *own("Chain", widths=[4096] * 3), *layout, "ipu.micro_batch=1024")
    product = 2 * 1024 * 4096**2 / (rate * 1e12)
    # The first stage also recomputes.
    assert column(planned, "work_seconds") == pytest.approx([4 * product, 3 * product], rel=0.02)
    assert planned["utilisation"] == pytest.approx(4 * (4 + 3) / (2 * (4 + 1) * 4), rel=0.02)


@pytest.mark.parametrize(
    ("name", "expected"), [("grouped", 8 / 11), ("interleaved", 0.75 * 8 / 11), ("sequential", 0.25)]
)
def test_schedules(name, expected):
    stages = [schedule.Passes(ipu, 1, 2) for ipu in range(4)]
    slots = schedule.timeline(name, stages, 8)
    assert schedule.utilisation(name, stages, 8) == pytest.approx(expected)
    assert 8 * 3 / max(each.start + each.length for each in slots) == pytest.approx(
        expected, rel=0.11 if name == "interleaved" else 1e-9
    )
    for micro_batch in range(8):
        path = [each for each in slots if each.micro_batch == micro_batch]
        assert [each.ipu for each in path] == [0, 1, 2, 3, 3, 2, 1, 0]
        assert all(before.start + before.length <= after.start for before, after in zip(path, path[1:]))


def test_the_search_equals_brute_force_on_any_costs():
    draw = random.Random(0)
    for _ in range(200):
        layers, ipus = draw.randint(0, 6), draw.randint(1, 4)
        shares = itertools.product(range(ipus), range(layers + 1), range(layers + 1))
        costs = {share: draw.choice([*range(6), math.inf]) for share in shares}

        def rank(split, costs=costs):
            each = [costs[ipu, sum(split[:ipu]), sum(split[: ipu + 1])] for ipu in range(len(split))]
            return max(each), sum(cost**2 for cost in each)

        best, found = min(map(rank, splits(layers, ipus))), best_split(layers, ipus, lambda *at, costs=costs: costs[at])
        assert found is None if best[0] == math.inf else rank(found) == best


@pytest.mark.parametrize(
    ("widths", "tie", "overrides", "limit"),
    [
        ([64, 900, 64, 64, 300, 300, 64], [], [], None),
        ([64] * 7, [2, 5], [], None),
        ([10, 16, 200, 50, 50, 50, 16], [], ["ipu.recomputation=layers"], None),
        ([64, 65536, 64, 2048, 2048, 2048, 64], [], ["ipu.micro_batch=768", "ipu.memory_proportion=0.05"], "memory"),
        ([9000, 9000, 64, 9000, 4000, 64, 64], [], [], "nothing fits"),
    ],
)
def test_auto_equals_the_best_of_all_listed_splits(widths, tie, overrides, limit):
    overrides = [
        *SMALL,
        *own("Chain", widths=widths, tie=tie),
        "ipu.stages=3",
        "ipu.gradient_accumulation=8",
        *overrides,
    ]
    config = plan_command._config(overrides)
    dry_run, estimates = DryRun(config), []
    for split in splits(6, 3):
        try:
            listed = dataclasses.replace(config, ipu=dataclasses.replace(config.ipu, layers_per_ipu=split))
            estimates.append(dry_run.plan(listed).estimate)
        except InputError as error:
            assert not split[1] or any(tie[0] <= cut < tie[1] for cut in (split[0], 6 - split[2])), error
    chosen, fitting = dry_run.plan(config).estimate, [each for each in estimates if each.verdict != "too_large"]
    if limit == "nothing fits":
        assert not fitting and chosen.fullest.total_bytes == min(each.fullest.total_bytes for each in estimates)
        return
    assert chosen.verdict != "too_large"
    assert chosen.bottleneck.picoseconds == min(each.bottleneck.picoseconds for each in fitting)
    assert any(each.bottleneck.picoseconds < chosen.bottleneck.picoseconds for each in estimates) == bool(limit)


def test_every_remedy_fits_and_the_micro_batch_is_the_largest():
    overrides = [*SMALL, *own("Chain", widths=[3584] * 5), "ipu.micro_batch=1024", "ipu.gradient_accumulation=2"]
    overrides += ["ipu.memory_proportion=0.01"]
    planned = plan(*overrides, "require.fits=true", code=3)
    remedies = {each["change"]: each["overrides"] for each in planned["remedies"]}
    assert set(remedies) == {"the largest micro batch", "more stages", "off-chip state", "half precision"}
    for remedy in remedies.values():
        assert plan(*overrides, *remedy, "require.fits=true")["verdict"] != "too_large"
    largest = int(remedies["the largest micro batch"][0].partition("=")[2])
    config = plan_command._config([*overrides, f"ipu.micro_batch={largest + 1}"])
    assert DryRun(config).plan(config).estimate.verdict == "too_large"


def test_changes_are_piled_up_for_a_model_that_no_host_could_hold(capsys):
    assert main(["plan", *SMALL, *own("Chain", widths=[10**6] * 3), "ipu.micro_batch=1"]) == 0
    assert "Nothing that we tried would fit" in capsys.readouterr().out
    (remedy,) = plan(*SMALL, *own("Chain", widths=[9000] * 3), "ipu.micro_batch=1")["remedies"]
    assert remedy["change"] == "several changes" and remedy["total_bytes"] <= 897 * MIB


def test_a_serialised_vocabulary_needs_the_scratch_of_one_piece():
    pytest.importorskip("transformers")
    overrides = ["model=gpt2", "model.layers=1", "model.config.n_embd=32", "data=text", "task=language_model"]
    overrides += ["data.vocabulary_size=4000", "data.sequence_length=16", "ipu.micro_batch=3"]
    states, table, logits = 48 * 32, 4000 * 32, 48 * 4000
    for pieces in (1, 4):
        planned = plan(*overrides, f"ipu.embedding_serialization={pieces}")
        assert column(planned, "temporaries_bytes") == [10 * 4 * (states + (table + logits) // pieces)]


def test_remedies_are_tried_together_and_each_is_needed():
    overrides = [*SMALL, *own("Chain", widths=[9000] * 3, tie=[1, 2]), "precision=fp16_sr"]
    overrides += ["ipu.micro_batch=1", "ipu.gradient_accumulation=9"]
    (remedy,) = plan(*overrides)["remedies"]
    assert remedy["overrides"] == [
        "ipu.optimizer_state=off_chip",
        "ipu.memory_proportion=0.15",
        "precision.accumulators=float16",
    ]
    for left_out in remedy["overrides"]:
        config = plan_command._config([*overrides, *(each for each in remedy["overrides"] if each != left_out)])
        assert DryRun(config).plan(config).estimate.verdict == "too_large"
