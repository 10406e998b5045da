"""A module without `layers` is pipelined as it is."""

import ordinary
from stock import assert_like_stock, ours

from ipu_core.cli.main import main

TWO_STAGES = ["ipu.stages=2", "ipu.gradient_accumulation=3"]


def test_two_stages(tmp_path):
    assert_like_stock(tmp_path, ordinary.Plain, ordinary.Images, "ipu.recomputation=layers", stages=2)


def test_a_plan_without_samples(capsys):
    data = ["data=synthetic", "data.image_size=6", "data.channels=1", "data.classes=4"]
    assert (
        main(["plan", "model._target_=ordinary.Plain", "trainer=lightning", "optimizer=own", *data, *TWO_STAGES]) == 0
    )
    assert "the head on IPU 1" in capsys.readouterr().out


class Siamese(ordinary.Plain):
    def forward(self, x):
        return super().forward(x) - super().forward(-x)


def test_modules_that_run_twice_cannot_be_split(tmp_path, capsys):
    assert ours(tmp_path, Siamese, ordinary.Images, *TWO_STAGES)[0].code == 2
    assert "do not call two modules with weights once each" in capsys.readouterr().err
