"""An attention mask's -inf in float16, against float32 in plain PyTorch."""

import math

import pytest
import torch
from helpers import Forward, infer, precision
from torch import nn
from torch.nn import functional as F

from ipu_core.portable import poptorch

FUTURE = torch.ones(4, 4).triu(1).bool()
PADDING = torch.tensor([[True, False, False, False], [False] * 4])


def additive(hidden, like):
    return torch.zeros(hidden.shape, dtype=like.dtype).masked_fill(hidden, -math.inf)


def attend(x, mask):
    return F.scaled_dot_product_attention(x, x, x, attn_mask=mask)


def by_hand(x, hide):
    return hide(x @ x.mT).softmax(-1).nan_to_num() @ x


ATTENTIONS = {
    "boolean": lambda x, future, padding: attend(x, ~(future | padding)),
    "additive": lambda x, future, padding: attend(x, additive(future | padding, x)),
    "two masks added": lambda x, future, padding: attend(x, additive(future, x) + additive(padding, x)),
    "cast from float32": lambda x, future, padding: attend(x, additive(future | padding, x.float()).to(x.dtype)),
    "filled, then scaled": lambda x, f, p: by_hand(x, lambda scores: scores.masked_fill(f | p, -math.inf) / 2),
    "baddbmm": lambda x, f, p: additive(f | p, x).baddbmm(x, x.mT).softmax(-1).nan_to_num() @ x,
}


@pytest.mark.lax
@pytest.mark.parametrize("settings", [{}, {"stochastic": True}, {"partials": torch.half}], ids=str)
@pytest.mark.parametrize("name", ATTENTIONS)
def test_a_row_that_is_all_masked_is_as_in_float32(name, settings):
    x, future, padding = torch.randn(2, 4, 3).half(), FUTURE.expand(2, 4, 4), PADDING[:, None]
    expected = ATTENTIONS[name](x.float(), future, padding)
    assert not expected[0, 0].nan_to_num().any()  # Zeros, or NaN from torch 2.0's attention.
    result = infer(ATTENTIONS[name], x, future, padding, iterations=2, **settings)
    torch.testing.assert_close(result.float(), expected, atol=1e-2, rtol=0, equal_nan=True)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="a row that is all masked gives NaN")
def test_left_padding_trains_as_in_float32_and_counts_as_no_overflow():
    def forward(self, x, future, padding):
        y = self.attention(x, x, x, attn_mask=future, key_padding_mask=padding, need_weights=False)[0]
        return poptorch.identity_loss(y.float().square(), "mean")

    half, plain = (Forward(forward, attention=nn.MultiheadAttention(4, 2, batch_first=True)) for _ in range(2))
    plain.load_state_dict(half.half().state_dict())
    x = torch.randn(2, 4, 4).half()
    executor = poptorch.trainingModel(half, precision(), torch.optim.SGD(half.parameters(), lr=1))
    executor(x, FUTURE, PADDING)
    plain(x.float(), FUTURE, PADDING).backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    torch.testing.assert_close(half.state_dict(), plain.state_dict(), atol=2e-3, rtol=0, check_dtype=False)
    assert executor._numerics_stats()[0]["activations_saturated"] == 0


def test_scores_that_overflow_still_saturate():
    x = torch.tensor([[-60000.0, -50000.0]]).half()
    assert infer(lambda x: (x + x).softmax(-1), x).tolist() == [[0.5, 0.5]]
