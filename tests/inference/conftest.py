import functools
import shutil
from pathlib import Path

import pytest
from inference_helpers import CLASSES, SMALL_VIT, paint, run_command, trained

from ipu_core.data.workers import stop_workers


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPU_CORE_CACHE", str(tmp_path_factory.getbasetemp() / "using_cache"))
        yield
    stop_workers()


@pytest.fixture
def command(capsys):
    return functools.partial(run_command, capsys)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return paint(tmp_path_factory.mktemp("photos"), CLASSES, 30)


@pytest.fixture(scope="module")
def photo_run(own_cache, photos, tmp_path_factory):
    """Pipelined, in float16, on a folder with a seeded split, a centre crop and a mean for each channel."""
    data = ["data=folder", f"data.root={photos}", "data.image_size=8", "data.eval_resize=10", "data.workers=0"]
    data += ["data.mean=[0.3,0.4,0.5]", "data.std=0.2", "data.val_share=0.3", "data.split_seed=5"]
    data += ["data.classes=[" + ",".join(f"'{name}'" for name in CLASSES) + "]"]
    layout = ["ipu=pipeline2", "ipu.micro_batch=2", "precision=fp16_sr", "epochs=3"]
    return trained(tmp_path_factory.mktemp("photo_run"), *SMALL_VIT, *data, *layout)


@pytest.fixture
def first_release(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format1" / "first_release", tmp_path / "released")
