"""`debug=smoke`, and under it every preset and every supported pair of options, through the real command."""

import itertools
from importlib.util import find_spec

import pytest
import yaml
from helpers import Run
from hydra import compose, initialize_config_dir
from sweep_helpers import job, start

from ipu_core.config import InputError, groups, load_config
from ipu_core.config.compose import resolved_values
from ipu_core.data import synthetic

HAS_TENSORFLOW = find_spec("tensorflow") is not None
OPTIONS = {
    "model": ["cnn", "resnet", "vit", "leaky_cnn"],
    "trainer": ["poptorch", "lightning", *(["tensorflow"] if HAS_TENSORFLOW else [])],
    "ipu": ["pipeline2", "pipeline4", "single", "replicas4", "pod16"],
    "precision": ["fp32", "mixed", "fp16", "fp16_sr"],
}
# The fewest of TensorFlow's slow jobs: one for each ipu option.
IN_TENSORFLOW = {
    ("vit", "pipeline2"),
    ("cnn", "pipeline4"),
    ("resnet", "single"),
    ("resnet", "replicas4"),
    ("cnn", "pod16"),
}
SMALL_VIT = {"layers": 4, "width": 8, "heads": 2, "mlp_width": 8}
SMALL_TEXT = {"data": {"sequence_length": 16, "vocabulary_size": 300}, "ipu": {"layers_per_ipu": "auto"}}
SMALL_BERT = {"vocab_size": 300, "hidden_size": 12, "intermediate_size": 8}
# By the first word of a preset's name.
SMALL = {
    "vit": {"model": SMALL_VIT, "data": {"image_size": 32, "eval_resize": 40, "workers": 0}},
    "bert": {"model": {"layers": 3, "config": SMALL_BERT}, **SMALL_TEXT},
    "gpt2": {"model": {"layers": 3, "config": {"vocab_size": 302, "n_embd": 12}}, **SMALL_TEXT},
}


def spelt(values, prefix=""):
    for name, value in values.items():
        yield from spelt(value, f"{prefix}{name}.") if isinstance(value, dict) else [f"{prefix}{name}={value}"]


def cases():
    for (m, model), (i, ipu) in itertools.product(enumerate(OPTIONS["model"]), enumerate(OPTIONS["ipu"])):
        in_tensorflow = HAS_TENSORFLOW and (model, ipu) in IN_TENSORFLOW
        trainer = "tensorflow" if in_tensorflow else OPTIONS["trainer"][(m + i // 3) % 2]
        yield {"model": model, "trainer": trainer, "ipu": ipu, "precision": OPTIONS["precision"][(m + i) % 4]}


def smoke(*overrides):
    with initialize_config_dir(str(groups.CONF), version_base="1.3"):
        return load_config(resolved_values(compose("config", ["debug=smoke", *overrides])))


def test_the_cases_cover_every_supported_pair():
    covered = {pair for case in cases() for pair in itertools.combinations(case.values(), 2)}
    wanted = {pair for a, b in itertools.combinations(OPTIONS.values(), 2) for pair in itertools.product(a, b)}
    assert wanted - covered == ({("leaky_cnn", "tensorflow")} if HAS_TENSORFLOW else set())
    with pytest.raises(InputError, match="Keras versions"):
        smoke("model=leaky_cnn", "trainer=tensorflow")


def test_every_preset_and_pair_trains(tmp_path):
    experiments = {}
    for case in cases():
        sizes = {"model": {**SMALL_VIT, "layers": 2}} if case["model"] == "vit" else {}
        experiments["-".join(case.values())] = {"defaults": [{f"override /{k}": v} for k, v in case.items()], **sizes}
    for name in groups.options("experiment"):
        if HAS_TENSORFLOW or name != "resnet_rounding":
            experiments[f"small_{name}"] = {"defaults": [name, "_self_"], **SMALL.get(name.partition("_")[0], {})}
    (tmp_path / "conf/experiment").mkdir(parents=True)
    for name, content in experiments.items():
        (tmp_path / f"conf/experiment/{name}.yaml").write_text(f"# @package _global_\n{yaml.safe_dump(content)}")
    arguments = [f"experiment={','.join(experiments)}", "debug=smoke", "max_steps=2", "device=cpu"]
    code = start(tmp_path, "train", "-m", *arguments, "hydra.sweep.dir=sweep").wait(1200)
    assert code == 0, (tmp_path / "said").read_text()[-5000:]
    for number in range(len(experiments)):
        summary = job(tmp_path / "sweep", number).summary
        assert (summary["status"], summary["steps"], summary["val_loss"] > 0) == ("finished", 2, True)


@pytest.mark.long
@pytest.mark.parametrize("precision", groups.options("precision"))
@pytest.mark.parametrize("trainer", OPTIONS["trainer"])
@pytest.mark.parametrize("preset", groups.options("experiment"))
def test_every_preset_runs_strict_in_every_trainer_and_precision(preset, trainer, precision, tmp_path):
    overrides = [f"experiment={preset}", f"trainer={trainer}", f"precision={precision}", "ipu.strict=true"]
    overrides += spelt(SMALL.get(preset.partition("_")[0], {}))
    try:
        smoke(*overrides)
    except InputError as error:
        pytest.skip(f"no such run: {error}")
    run = Run(tmp_path / "run", *overrides, "debug=smoke", "max_steps=2", "device=cpu")
    assert (run.code, run.summary["steps"], run.summary["val_loss"] > 0) == (0, 2, True)


@pytest.mark.parametrize(
    ("overrides", "accumulation"),
    [
        ([], 1),
        (["experiment=lightning_pipeline"], 7),
        (["ipu=pod16", "trainer=tensorflow"], 8),
        (["precision=fp16", "precision.accumulators=float16"], 2),
    ],
)
def test_the_batch_is_the_smallest_legal_one(overrides, accumulation):
    ipu = smoke(*overrides).ipu
    assert (ipu.micro_batch, ipu.gradient_accumulation, ipu.device_iterations) == (1, accumulation, 1)
    with pytest.raises(InputError):
        smoke(*overrides, f"ipu.gradient_accumulation={accumulation - 1}")


def test_nothing_is_downloaded_and_the_data_keeps_its_shape():
    config = smoke("experiment=vit_finetune", "data.classes=[cat,dog,eel]")
    data = config.data.arguments
    assert (config.data.target, config.model.arguments["pretrained"]) == ("ipu_core.data.synthetic", None)
    assert (data["channels"], data["image_size"], data["classes"], data["random_crop"]) == (3, 224, 3, 0.05)


def test_its_few_samples_draw_no_warning_of_missing_classes():
    data = synthetic(**smoke().data.arguments)
    assert len(data.train) < len(data.classes) and "Warning" not in "".join(data.notes)


def test_the_command_line_wins_and_is_still_checked():
    config = smoke("ipu.micro_batch=4", "max_steps=5", "require.max_val_loss=3")
    assert (config.data.arguments["train_samples"], config.require.max_val_loss) == (20, 3)
    for override in ("+data.flipp=true", "ipu.stages=0", "max_steps=few"):
        with pytest.raises(InputError, match=override.lstrip("+").partition("=")[0]):
            smoke(override)


def test_a_users_own_model_and_data_stay():
    config = smoke("model._target_=mine.Model", "data._target_=mine.Data")
    assert (config.model.target, config.data.target, config.ipu.micro_batch) == ("mine.Model", "mine.Data", 2)
