"""The picture of an evaluation, read back from its pixels."""

import io

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_rgb
from PIL import Image

from ipu_core import pages
from ipu_core.runs.pictures import draw_scores

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def places_of(picture, colour):
    """The columns and the heights of the pixels that are tinted with it."""
    ink = 255 - np.asarray(Image.open(io.BytesIO(picture.png)).convert("RGB")).astype(float)
    wanted = 1 - np.array(to_rgb(colour))
    lengths = np.linalg.norm(ink, axis=-1)
    rows, columns = ((lengths > 40) & (ink @ wanted > 0.999 * lengths * np.linalg.norm(wanted))).nonzero()
    return columns, len(ink) - rows


def test_true_values_run_along_the_bottom_on_the_scale_of_the_predictions():
    true = np.linspace(100, 200, 50)
    points = {"true": [*true, 150], "predicted": [*(100 + true / 4), float("nan")]}
    picture = draw_scores({"test_samples": 51, "test_rmse": None, "test_r2": np.nan, "points": points}, split="test")
    assert picture.name == "predicted_against_true.png"
    assert np.polyfit(*places_of(picture, pages.COLOURS[0]), 1)[0] == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("labels", [2, 300])
def test_recall_runs_along_the_bottom_and_the_worst_label_has_a_colour(labels):
    good = {"class": "_$a_$", "average_precision": 1.0, "recall": [1, 0], "precision": [1, 1]}
    poor = {"class": "猫", "average_precision": 0.2, "recall": [1, 0], "precision": [0.2, 1]}
    with matplotlib.rc_context({"text.usetex": True}):
        picture = draw_scores({"val_samples": 9, "precision_recall": [poor, *[good] * (labels - 1)]})
    high, low = (np.median(places_of(picture, each)[1]) for each in pages.COLOURS[: min(labels, 5)][-2:])
    assert picture.name == "precision_recall.png" and high - low == pytest.approx(0.8 / 1.02 * 3.6 * 160, abs=5)


def test_classes_give_a_confusion_matrix_and_means_alone_give_nothing():
    scores = {"val_samples": 3, "val_loss": 1.0}
    assert draw_scores(scores) is None
    picture = draw_scores({**scores, "labels": np.array([0, 1, 1]), "predictions": np.array([0, 0, 1])}, ["a", "b"])
    assert picture.name == "confusion.png" and Image.open(io.BytesIO(picture.png)).format == "PNG"
