"""The layers and losses that random models are made of.

A layer is built for activations of shape (batch, c, h, w), with h and w even. It may return any shape.
"""

import math

import torch
from helpers import Forward
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize, prune

from ipu_core.models import CNN, ResNet, ViT
from ipu_core.portable import poptorch

CLASSES = 6


def weight(*shape):
    return nn.Parameter(0.5 * torch.randn(shape))


def with_buffer(function, value):
    module = Forward(function)
    module.register_buffer("b", value)
    return module


def tokens(x):
    return x.flatten(2)[:, :4].transpose(1, 2)[:, :5]  # Five of width four.


def future(x):
    return torch.full((5, 5), -math.inf, dtype=x.dtype).triu(1)


def left_padded(x):
    """A causal mask with the first token hidden, so that the first row is all masked."""
    return torch.ones(5, 5).tril().bool() & (torch.arange(5) > 0)


def attend(x, **settings):
    return F.scaled_dot_product_attention(*[tokens(x)[:, None]] * 3, **settings)


def ranks(x):
    """Indices that depend on the input, but on no near tie."""
    return (torch.arange(x.shape[-1]) // 2 + (x.detach() > 100)).long()


def assigned(x):
    y = x.clone()
    y[:, 0] = x[:, 1] * 2
    y[..., 1::2] += 1
    y[0, 2].zero_()
    return y


def changed_through_a_view(x):
    y = x * 1
    view = y.transpose(1, 3)[:, 1:]
    view.mul_(0.5).add_(1)
    return y


def averaged(m, x):
    with torch.no_grad():
        m.b.mul_(0.9).add_(x.mean((0, 2, 3)), alpha=0.1)
    return x - m.b[:, None, None]


def counted(m, x):
    m.b += 1
    return x * (1 + 1 / m.b)


def changed_through_data(m, x):
    m.b.data.mul_(0.9).add_(0.2)
    return x + m.b


def hooked(m, x):
    y = x * m.w
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient * m.w.detach().cos())
    return y


def saved_on_cpu(m, x):
    with torch.autograd.graph.save_on_cpu():
        return m.a(x).tanh()


class ReadsItsModule(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, module):
        ctx.module = module
        return x * module.w

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.module.w, None


class Symmetric(nn.Module):
    def forward(self, w):
        return w.triu() + w.triu(1).t()


def parametrized(layer):
    parametrize.register_parametrization(layer, "weight", Symmetric())
    return layer


def frozen(layer):
    return layer.eval().requires_grad_(False)


def with_statistics(norm):
    norm.running_mean.normal_(0, 0.3)
    norm.running_var.uniform_(0.5, 2)
    return norm


def metrics(x):
    scores = x.detach().flatten(1)[:, :CLASSES].float()
    labels = (scores[:, 0] > 100).long()
    right = (scores.argmax(1) == labels).float().mean() + (scores.topk(2).indices == labels[:, None]).any(1).sum()
    return x + (right > 100)


FUNCTIONS = {
    **{name: getattr(F, name) for name in ("relu", "relu6", "elu", "selu", "celu", "gelu", "silu", "mish")},
    **{name: getattr(F, name) for name in ("leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "logsigmoid")},
    **{name: getattr(F, name) for name in ("softplus", "softsign", "softshrink", "hardshrink", "tanhshrink", "glu")},
    **{name: getattr(torch, name) for name in ("sigmoid", "tanh", "sin", "cos", "atan", "asinh", "erf", "abs", "neg")},
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "relu in place": lambda x: F.relu(x * 1, inplace=True),
    "threshold": lambda x: F.threshold(x, 0.1, -0.2),
    "exponentials": lambda x: (lambda y: y.exp() + y.expm1() - y.exp2() - y.cosh() + y.sinh())(x.tanh()) / 2,
    "logarithms": lambda x: (lambda y: y.log() + y.log1p() - y.log2() + y.log10())(x.square() + 1),
    "roots": lambda x: (lambda y: y.sqrt() + y.rsqrt() - y.reciprocal())(x * x + 1),
    "powers": lambda x: x.tanh() ** 3 + 2 ** x.tanh() - (x.sigmoid() + 1) ** x.cos(),
    "arithmetic": lambda x: (1 - x) / 3 + torch.sub(x, x.flip(1), alpha=0.5) / (2 + x.sin()),
    "addcmul": lambda x: torch.addcmul(x, x.sin(), x.cos(), value=0.5) + torch.addcdiv(x, x, x.cos() + 2),
    "lerp": lambda x: torch.lerp(x, x.flip(1), 0.3) + torch.lerp(x, x.flip(2), x.sigmoid()),
    "atan2": lambda x: torch.atan2(x, x.cos() + 2) + torch.logaddexp(x, x.flip(1)),
    "clamps": lambda x: x.clamp(-0.5, 0.7) + x.clamp_min(0.1) - x.clamp_max(-0.1),
    "maximum": lambda x: torch.maximum(x, x.flip(1)) + torch.minimum(x, x.flip(3)),
    "steps": lambda x: x + 0.01 * (x.floor() + x.ceil() + x.round() + x.sign() + x.trunc()),
    "remainders": lambda x: (lambda y: y % 2.5 + y.fmod(2.5))(x.tanh() / 2 + 4),  # Far from the jump at 5.
    "straight through": lambda x: x + (x.tanh() - x).detach(),
    "where": lambda x: torch.where((x > 0) & ~(x >= 1) | (x < -1), x, x * 0.5),
    "comparisons": lambda x: (lambda y: x * ((x <= y).float() + (x > y) + (x < y) + (x >= y) + (x != y)))(x.flip(1)),
    "logic": lambda x: x * torch.logical_or(torch.logical_and(x <= 0.5, x != 7), torch.logical_not(x == 7)),
    "masked fill": lambda x: x.masked_fill(x > 0.5, 0.5),
    "nan to num": lambda x: x.nan_to_num() + x.isnan() + x.isinf(),
    "casts": lambda x: x.float().sin() + x.double().cos() + (x > 100).int(),
    "integers": lambda x: x + ((ranks(x) * 3 + 1) // 2 % 3) / 4,
    "made tensors": lambda x: x * torch.linspace(0.5, 1, x.shape[3]) + torch.eye(*x.shape[2:]) + torch.tensor([0.5]),
    "ranges": lambda x: x + torch.arange(1, x.shape[3] + 1) / 8 - torch.arange(0, 2 * x.shape[3], 2) / 8,
    "made alike": lambda x: x * torch.ones_like(x) + torch.zeros_like(x) + torch.full_like(x, 0.1) + x.new_ones(1),
    "new tensors": lambda x: x + x.new_zeros(x.shape[1:]) + x.new_full((1,), 0.1) + torch.zeros(1) + torch.ones(1) / 4,
    "softmax": lambda x: x.softmax(1) * 3 + x.log_softmax(-1) / 2,
    "logsumexp": lambda x: x - x.logsumexp(2, keepdim=True),
    "means": lambda x: x - x.mean((0, 2), keepdim=True) + x.mean() + x.sum(1, keepdim=True) / 16 + x.sum() / 999,
    "variances": lambda x: x / (1 + x.var((1, 2), keepdim=True) + x.std()) + torch.var_mean(x, 1, keepdim=True)[1],
    "extremes": lambda x: x + (x.amax(1, keepdim=True) + x.amin(2, keepdim=True) + x.max() + x.min()) / 4,
    "max with indices": lambda x: x.max(1, keepdim=True).values + x.min(3, keepdim=True).values + x,
    "any and all": lambda x: x + (x > 100).any() + (x < 100).all(1, keepdim=True) + (x < 100).all(),
    "norms": lambda x: F.normalize(x + 1, dim=1) + x.norm(1) / 999,
    "cosine similarity": lambda x: F.cosine_similarity(x + 1, x.flip(2) - 1),
    "renorm": lambda x: x.renorm(2, 1, 3),
    "cumsum": lambda x: x.cumsum(2) / 2,
    "products": lambda x: (1 + x.tanh() / 2).cumprod(3) + (1 + x.tanh() / 2).prod(2, keepdim=True),
    "sort": lambda x: x.sort(3).values,
    "topk": lambda x: x.topk(2, dim=1).values,
    "median": lambda x: x[:, :3].median(1).values,
    "metrics": metrics,
    "view": lambda x: x.reshape(len(x), -1, 2).transpose(1, 2).contiguous().view(x.shape),
    "permute": lambda x: x.permute(0, 2, 3, 1).unsqueeze(1).squeeze(1)[None].squeeze(),
    "slices": lambda x: torch.cat([x[:, 1:], x[:, :1] * 2], 1)[..., ::2],
    "chunks": lambda x: (lambda a, b: torch.stack([a * b.sigmoid(), b], 2))(*x.chunk(2, 1)),
    "split": lambda x: torch.cat(x.split([1, x.shape[1] - 1], 1)[::-1], 1) + x.unbind(1)[1][:, None],
    "roll": lambda x: x.roll((1, -1), (0, 3)) + x.rot90(2, (2, 3)),
    "repeat": lambda x: x[:, :2].repeat(1, 2, 1, 1) + x[:, :1].expand(-1, 4, -1, -1),
    "repeat interleave": lambda x: x.repeat_interleave(2, dim=1),
    "triangles": lambda x: x.tril() - x.triu(1) + x.diagonal(0, 2, 3).mean(),
    "windows": lambda x: x.unfold(3, 2, 1),
    "unfold and fold": lambda x: F.fold(F.unfold(x, 2), x.shape[2:], 2) / 2,
    "as strided": lambda x: x.contiguous().as_strided((len(x), 5, 3), (x[0].numel(), 2, 1)),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last).sin(),
    "gather": lambda x: x.gather(3, ranks(x)),
    "scatter": lambda x: x.scatter_add(3, ranks(x), x.sin()) + x.scatter(3, ranks(x)[..., :1], 0.5),
    "index": lambda x: x[:, torch.tensor([2, 0, 0, 1])] + x.index_select(1, torch.tensor([1, 1, 3, 0])),
    "index add": lambda x: x.index_add(1, torch.tensor([0, 0]), x[:, 2:4]),
    "one hot": lambda x: x + F.one_hot(ranks(x)[..., 0], x.shape[3]),
    "assignment": assigned,
    "in place through a view": changed_through_a_view,
    "matmul": lambda x: x.tanh() @ x.transpose(2, 3).tanh() / 2,
    "einsum": lambda x: torch.einsum("bchw,bdhw->bcd", x.tanh(), x.cos()) / 8,
    "baddbmm": lambda x: torch.baddbmm(x[:, 0], x[:, 1, :, :2].tanh(), x[:, 2, :2], alpha=0.5),
    "vector products": lambda x: x + (x[0, 0].tanh() @ x[0, 1, 0]) @ x[0, 2, :, 0].tanh() / 8,
    "zero padding": lambda x: F.pad(x, (1, 0, 2, -1)),
    "padding modes": lambda x: sum(F.pad(x, (1, 1, 0, 1), mode) for mode in ("reflect", "replicate", "circular")) / 3,
    "max pool": lambda x: F.max_pool2d(x.relu(), 2),
    "overlapping max pool": lambda x: F.max_pool2d(x, 3, 1, 1),
    "max pool 1d": lambda x: F.max_pool1d(x.flatten(2), 3, 2, ceil_mode=True),
    "max pool 3d": lambda x: F.max_pool3d(x[:, None], 2),
    "average pool": lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    "adaptive pools": lambda x: F.adaptive_avg_pool2d(x, 3) + F.adaptive_avg_pool2d(x, 1),
    "adaptive max pool": lambda x: F.adaptive_max_pool2d(x, 3),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, (5, 3), mode="bilinear"),
    "pixel shuffle": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).flip(2), 2),
    "local response norm": lambda x: F.local_response_norm(x, 3),
    "attention": attend,
    "causal attention": lambda x: attend(x, is_causal=True),
    "masked softmax": lambda x: (tokens(x) @ tokens(x).mT + future(x)).softmax(-1) @ tokens(x),
}
if torch.__version__ >= "2.5":  # Before that, a row that is all masked gives NaN.
    FUNCTIONS["left-padded attention"] = lambda x: attend(x, attn_mask=left_padded(x))

LAYERS = {
    **{name: lambda c, h, w, f=f: Forward(lambda _, x: f(x)) for name, f in FUNCTIONS.items()},
    "linear": lambda c, h, w: nn.Linear(w, w),
    "linear without bias": lambda c, h, w: nn.Sequential(nn.Flatten(2), nn.Linear(h * w, 7, bias=False)),
    "bilinear layer": lambda c, h, w: Forward(lambda m, x: m.a(x.tanh(), x.cos()), a=nn.Bilinear(w, w, 2)),
    "convolution": lambda c, h, w: nn.Conv2d(c, c, 3, padding=1),
    "strided convolution": lambda c, h, w: nn.Conv2d(c, 16, (3, 2), stride=2, padding=(1, 0), bias=False),
    "dilated convolution": lambda c, h, w: nn.Conv2d(c, c, 2, dilation=2, padding=1),
    "same convolution": lambda c, h, w: nn.Conv2d(c, c, 3, padding="same", padding_mode="reflect"),
    "depthwise convolution": lambda c, h, w: nn.Conv2d(c, c, 3, padding=1, groups=c),
    "transposed convolution": lambda c, h, w: nn.ConvTranspose2d(c, 4, 2, stride=2),
    "convolution 1d": lambda c, h, w: nn.Sequential(nn.Flatten(2), nn.Conv1d(c, c, 3, padding=1, groups=2)),
    "convolution 3d": lambda c, h, w: Forward(lambda m, x: m.a(x[:, None]), a=nn.Conv3d(1, 2, 2)),
    "residual block": lambda c, h, w: Forward(
        lambda m, x: (x + m.b(m.a(x))).relu(), a=nn.Conv2d(c, c, 3, padding=1), b=nn.BatchNorm2d(c)
    ),
    "batch norm": lambda c, h, w: nn.BatchNorm2d(c),
    "batch norm 1d": lambda c, h, w: nn.Sequential(nn.Flatten(2), nn.BatchNorm1d(c, affine=False, momentum=0.5)),
    "cumulative batch norm": lambda c, h, w: nn.BatchNorm2d(c, momentum=None),
    "batch norm without statistics": lambda c, h, w: nn.BatchNorm2d(c, track_running_stats=False),
    "frozen batch norm": lambda c, h, w: frozen(with_statistics(nn.BatchNorm2d(c))),
    "batch norm in eval mode": lambda c, h, w: with_statistics(nn.BatchNorm2d(c)).eval(),
    "batch norm used twice": lambda c, h, w: Forward(lambda m, x: m.a(m.a(x).tanh()), a=nn.BatchNorm2d(c)),
    "layer norm": lambda c, h, w: nn.LayerNorm((h, w), eps=1e-2),
    "group norm": lambda c, h, w: nn.GroupNorm(2, c, eps=1e-2),
    "instance norm": lambda c, h, w: nn.InstanceNorm2d(c, eps=1e-2, affine=True),
    "instance norm with statistics": lambda c, h, w: nn.InstanceNorm2d(c, eps=1e-2, track_running_stats=True),
    "prelu": lambda c, h, w: nn.PReLU(c),
    "embedding": lambda c, h, w: Forward(lambda m, x: x + m.a(ranks(x)[..., 0] + 1), a=nn.Embedding(3, w)),
    "padded embedding": lambda c, h, w: Forward(
        lambda m, x: x + m.a(ranks(x)).mean(-1), a=nn.Embedding(3, 2, padding_idx=0)
    ),
    "lstm": lambda c, h, w: Forward(lambda m, x: m.a(tokens(x)[:, :2])[0], a=nn.LSTM(4, 3, batch_first=True)),
    "gru": lambda c, h, w: Forward(lambda m, x: m.a(tokens(x)[:, :2])[1], a=nn.GRU(4, 3, batch_first=True)),
    "rnn": lambda c, h, w: Forward(
        lambda m, x: m.a(tokens(x)[:, :2])[0], a=nn.RNN(4, 3, batch_first=True, bidirectional=True)
    ),
    "lstm cell": lambda c, h, w: Forward(lambda m, x: m.a(x[:, 0, 0])[0], a=nn.LSTMCell(w, 3)),
    "multi-head attention": lambda c, h, w: Forward(
        lambda m, x: m.a(*[tokens(x)] * 3, attn_mask=future(x))[0], a=nn.MultiheadAttention(4, 2, batch_first=True)
    ),
    "transformer layer": lambda c, h, w: Forward(
        lambda m, x: m.a(tokens(x)), a=nn.TransformerEncoderLayer(4, 2, 8, 0.0, layer_norm_eps=1e-2, batch_first=True)
    ),
    "bare parameters": lambda c, h, w: Forward(lambda m, x: x * m.a + m.b, a=weight(c, 1, 1), b=weight()),
    "tied weights": lambda c, h, w: Forward(lambda m, x: m.a(x).tanh() @ m.a.weight, a=nn.Linear(w, w)),
    "unused and frozen": lambda c, h, w: Forward(lambda m, x: m.a(x), a=frozen(nn.Linear(w, w)), b=nn.Linear(2, 2)),
    "moving average": lambda c, h, w: with_buffer(averaged, torch.zeros(c)),
    "counter": lambda c, h, w: with_buffer(counted, torch.zeros((), dtype=torch.long)),
    "change through .data": lambda c, h, w: with_buffer(changed_through_data, torch.zeros(w)),
    "gradient hook": lambda c, h, w: Forward(hooked, w=weight(w)),
    "custom backward": lambda c, h, w: Forward(lambda m, x: ReadsItsModule.apply(x, m) + m.w, w=weight(w)),
    "save on cpu": lambda c, h, w: Forward(saved_on_cpu, a=nn.Linear(w, w)),
    "functional call": lambda c, h, w: Forward(
        lambda m, x: torch.func.functional_call(m.a, {"weight": m.a.weight.tanh()}, (x,)), a=nn.Linear(w, w)
    ),
    "weight norm": lambda c, h, w: nn.utils.weight_norm(nn.Conv2d(c, c, 1)),
    "spectral norm": lambda c, h, w: nn.utils.spectral_norm(nn.Linear(w, w)),
    "parametrized spectral norm": lambda c, h, w: parametrizations.spectral_norm(nn.Linear(w, w)),
    "parametrization": lambda c, h, w: parametrized(nn.Linear(w, w)),
    "pruning": lambda c, h, w: prune.random_unstructured(nn.Linear(w, w), "weight", 0.5),
    "our cnn": lambda c, h, w: Forward(lambda m, x: m.a(x[:, :1].repeat(1, 1, 5, 5)[..., :20, :20]), a=CNN(1, 20, 4)),
    "our resnet": lambda c, h, w: Forward(
        lambda m, x: m.a(F.pad(x[..., :4, :4], (1, 1, 1, 1))), a=ResNet(c, 6, 4).eval()
    ),
    "our vit": lambda c, h, w: Forward(lambda m, x: m.a(x[..., :3, :3]), a=ViT(c, 3, 4, 1, 8, 2, 8, 2, norm_eps=1e-2)),
}


def marked(loss):
    """PopTorch does not find these losses by itself."""
    return lambda *arguments: poptorch.identity_loss(loss(*arguments), "mean")


def signs(labels):
    return labels % 2 * 2 - 1


# Functions of scores and targets of shape (batch, CLASSES), and labels of shape (batch,).
LOSSES = {
    "cross entropy": lambda s, t, y: F.cross_entropy(s, y),
    "summed cross entropy": lambda s, t, y: F.cross_entropy(s, y, ignore_index=1, reduction="sum"),
    "smoothed cross entropy": lambda s, t, y: F.cross_entropy(s, y, label_smoothing=0.1),
    "soft cross entropy": lambda s, t, y: F.cross_entropy(s, t.softmax(1)),
    "spatial cross entropy": lambda s, t, y: F.cross_entropy(s.view(-1, 3, 2, 1), (t[:, :2, None] > 0).long()),
    "unreduced cross entropy": marked(lambda s, t, y: F.cross_entropy(s, y, reduction="none") * t[:, 0].sigmoid()),
    "nll": lambda s, t, y: F.nll_loss(s.log_softmax(1), y),
    "mse": lambda s, t, y: F.mse_loss(s, t),
    "l1": lambda s, t, y: F.l1_loss(s, t),
    "smooth l1": lambda s, t, y: F.smooth_l1_loss(s, t, beta=0.5),
    "huber": marked(lambda s, t, y: F.huber_loss(s, t)),
    "bce": lambda s, t, y: F.binary_cross_entropy(s.tanh().sigmoid(), t.sigmoid()),
    "bce with logits": lambda s, t, y: F.binary_cross_entropy_with_logits(s, t.sigmoid(), pos_weight=t[0].exp()),
    "kl": lambda s, t, y: F.kl_div(s.log_softmax(1), t.softmax(1), reduction="batchmean"),
    "poisson": lambda s, t, y: F.poisson_nll_loss(s.tanh(), t.abs()),
    "soft margin": lambda s, t, y: F.soft_margin_loss(s.tanh(), t.sign()),
    "hinge": lambda s, t, y: F.hinge_embedding_loss(s, t.sign()),
    "ranking": lambda s, t, y: F.margin_ranking_loss(s[:, 0], s[:, 1], t[:, 0].sign(), margin=2),
    "cosine": lambda s, t, y: F.cosine_embedding_loss(s + 1, t, signs(y), margin=-0.9),
    "triplet": lambda s, t, y: F.triplet_margin_loss(s, t, t.flip(1), margin=3),
    "multi-label": marked(lambda s, t, y: F.multilabel_soft_margin_loss(s, (t > 0).to(s.dtype))),
    "two losses": marked(lambda s, t, y: F.cross_entropy(s, y) + 0.5 * F.mse_loss(s, t)),
    "ctc": lambda s, t, y: F.ctc_loss(
        s.view(-1, 2, 3).transpose(0, 1).log_softmax(2), y[:, None] % 2 + 1, [2] * len(y), [1] * len(y)
    ),
}
