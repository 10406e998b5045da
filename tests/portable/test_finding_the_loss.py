import pytest
import torch
from helpers import Forward
from torch import nn
from torch.nn import functional as F

from ipu_core.portable import poptorch


def one():
    return torch.ones(1)


def train(loss_of):
    """The output, and the gradient that was trained on, for a weight of 3."""
    model = Forward(lambda self, x: loss_of(self.weight * x), weight=nn.Parameter(torch.tensor([3.0])))
    output = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))(one())
    return output, 3 - model.weight.item()


def test_arithmetic_after_the_marker_is_reported_but_not_trained_on():
    assert train(lambda w: 5 * F.mse_loss(w, one())) == (20, 4)
    assert train(lambda w: nn.MSELoss()(w, one()).mul_(5)) == (20, 4)


def test_an_upstream_marker_only_reduces():
    assert train(lambda w: poptorch.identity_loss(5 * F.mse_loss(w, one()) + F.l1_loss(w, one()), "none")) == (22, 21)


def test_markers_are_followed_through_views_and_detach():
    def through_memory(w):
        parts = torch.zeros(2)
        parts[0] = F.mse_loss(w, one())
        parts[1] = F.l1_loss(w.detach(), one())
        return poptorch.identity_loss(parts, "mean")

    assert train(through_memory) == (3, 2)


def test_the_loss_may_sit_anywhere_in_the_output():
    output, gradient = train(lambda w: {"w": w, "deep": [poptorch.identity_loss(2 * w, "none")]})
    assert (output["w"], output["deep"][0], gradient) == (3, 6, 2)


@pytest.mark.parametrize(
    ("loss_of", "message"),
    [
        (lambda w: (w**2).sum(), "Couldn't find a loss"),
        (lambda w: F.mse_loss(w, one()) + F.l1_loss(w, one()), "Multiple independent losses"),
        (lambda w: poptorch.identity_loss(w.expand(2), "none"), "one element"),
        (lambda w: F.mse_loss(w.detach(), one()), "no trainable parameter"),
        (lambda w: F.nll_loss(w.view(1, 1), torch.zeros(1, dtype=torch.long), weight=one()), "class weights"),
    ],
)
def test_refusals(loss_of, message):
    with pytest.raises(poptorch.Error, match=message):
        train(loss_of)


def rows():
    return torch.tensor([[0.1, 0.2], [0.3, 0.05]])


def signs():
    return torch.tensor([1.0, -1.0])


LOSSES = {
    "cross_entropy": lambda w: nn.CrossEntropyLoss()(w * rows(), torch.tensor([0, 0])),
    "nll": lambda w: nn.NLLLoss()(w * rows(), torch.tensor([0, 1])),
    "l1": lambda w: nn.L1Loss()(w * rows(), rows()),
    "smooth_l1": lambda w: nn.SmoothL1Loss()(w * rows(), rows()),
    "bce": lambda w: nn.BCELoss()(w * rows(), rows()),
    "bce_with_logits": lambda w: nn.BCEWithLogitsLoss()(w * rows(), rows()),
    "kl_div": lambda w: nn.KLDivLoss(reduction="batchmean")(w * rows(), rows()),
    "poisson": lambda w: nn.PoissonNLLLoss()(w * rows(), rows()),
    "hinge": lambda w: nn.HingeEmbeddingLoss()(w * rows()[0], signs()),
    "soft_margin": lambda w: nn.SoftMarginLoss()(w * rows()[0], signs()),
    "cosine": lambda w: nn.CosineEmbeddingLoss()(w + rows(), rows(), signs()),
    "ranking": lambda w: nn.MarginRankingLoss()(w * rows()[0], rows()[1], signs()),
    "triplet": lambda w: nn.TripletMarginLoss()(w * rows(), rows(), -rows()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_torch_losses_are_markers(name):
    weight = torch.tensor([3.0], requires_grad=True)
    expected = LOSSES[name](weight)
    expected.backward()
    loss, gradient = train(LOSSES[name])
    assert (loss.item(), gradient) == pytest.approx((expected.item(), weight.grad.item()), abs=1e-6)


def test_identity_loss_on_the_host():
    x = torch.tensor([1.0, 3.0])
    assert [poptorch.identity_loss(x, each).tolist() for each in ("sum", "mean", "none")] == [4, 2, [1, 3]]
    with pytest.raises(ValueError, match="max"):
        poptorch.identity_loss(x, "max")


@pytest.mark.parametrize("kind", [torch.tensor, tuple])
def test_ctc_is_a_marker(kind):
    scores, labels = torch.randn(5, 2, 4), torch.tensor([[1, 2], [3, 3]])

    def loss_of(w, reduction="mean"):
        return nn.CTCLoss(reduction=reduction)(
            (w * scores.to(w)).log_softmax(2), labels.to(w.device), kind([5, 4]), kind([2, 1])
        )

    weight = torch.tensor([3.0], requires_grad=True)
    expected = loss_of(weight)
    expected.backward()
    assert train(loss_of) == pytest.approx((expected.item(), weight.grad.item()), abs=1e-5)
    with pytest.raises(poptorch.Error, match="none"):
        train(lambda w: loss_of(w, "none"))
