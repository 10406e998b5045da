"""The random operations of random models. A model returns what it drew, and eager PyTorch replays that."""

import torch
from torch import distributions, nn
from torch.nn import functional as F

SHAPE = (2, 64)  # Large enough that no two honest draws are equal.


def empty(p):
    return torch.empty(SHAPE, dtype=p.dtype)


# These multiply a positive tensor by random factors, and have a gradient.
MULTIPLIERS = {
    "dropout": lambda t: F.dropout(t, 0.4),
    "dropout in place": lambda t: F.dropout(t * 1, 0.5, inplace=True),
    "native dropout": lambda t: torch.native_dropout(t, 0.5, True)[0],
    "channel dropout": lambda t: F.dropout2d(t[..., None, None], 0.5).flatten(1),
    "rrelu": lambda t: -F.rrelu(-t, 0.1, 0.9, training=True),
}
# These are given a tensor of halves.
SAMPLERS = {
    "rand": lambda p: torch.rand(SHAPE),
    "randn": lambda p: torch.randn(SHAPE),
    "randint": lambda p: torch.randint(3, SHAPE),
    "randperm": lambda p: torch.randperm(p.numel()).view(SHAPE) / 64,
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randint_like": lambda p: torch.randint_like(p, 1, 4),
    "bernoulli": torch.bernoulli,
    "bernoulli(number)": lambda p: torch.bernoulli(p, 0.4),
    "bernoulli_(number)": lambda p: empty(p).bernoulli_(0.6),
    "bernoulli_(tensor)": lambda p: empty(p).bernoulli_(p),
    "bernoulli_(scalar tensor)": lambda p: torch.empty_like(p).bernoulli_(torch.tensor(0.4)),
    "bernoulli of a literal": lambda p: torch.tensor(0.5).expand(SHAPE).bernoulli(),
    "uniform_": lambda p: p.clone().uniform_(-1, 2),
    "normal_": lambda p: p.clone().normal_(1, 0.5),
    "normal_ of a slice": lambda p: (lambda whole: (whole[1].normal_(), whole)[1][1])(torch.stack([p, p])),
    "exponential_": lambda p: p.clone().exponential_(2),
    "log_normal_": lambda p: p.clone().log_normal_(0, 0.5),
    "cauchy_": lambda p: p.clone().cauchy_().clamp(-9, 9),
    "geometric_": lambda p: p.clone().geometric_(0.5),
    "random_": lambda p: p.clone().random_(-1, 3),
    "normal(tensor, number)": lambda p: torch.normal(p, 1.0),
    "normal(tensor, tensor)": lambda p: torch.normal(p, p),
    "poisson": lambda p: torch.poisson(p * 3),
    "multinomial": lambda p: torch.multinomial(p[:, :3], SHAPE[1], replacement=True),
    "shuffle by argsort": lambda p: torch.rand_like(p).argsort(1) / 32,
    "alpha dropout": lambda p: F.alpha_dropout(p, 0.5, training=True),
    "gumbel softmax": lambda p: F.gumbel_softmax(torch.stack([p, p], 2))[..., 0],
    "attention dropout": lambda p: F.scaled_dot_product_attention(*[p.view(-1, 1, 1)] * 3, dropout_p=0.5).view(SHAPE),
    "Normal": lambda p: distributions.Normal(p, p).rsample(),
    "Uniform": lambda p: distributions.Uniform(-p, p).sample(),
    "Beta": lambda p: distributions.Beta(p.float(), p.float()).sample(),
    "Gamma": lambda p: distributions.Gamma(p.float() * 4, 2.0).sample(),
    "Categorical": lambda p: distributions.Categorical(torch.stack([p, p], 2)).sample(),
}
# Fused micro batches share constants and weights, so an operation on those alone may run only once.
SOURCES = ("a constant", "a weight", "the input")
DRAWS = [(name, source) for name in (*MULTIPLIERS, *SAMPLERS) for source in SOURCES]


def draw(name, source):
    """The result of an operation, and the random part of it."""
    if name in MULTIPLIERS:
        result = MULTIPLIERS[name](source)
        return result, (result / source).detach().float()
    sample = SAMPLERS[name](source.detach() * 0 + 0.5).float()
    return sample, sample


class Drawing(nn.Module):
    def __init__(self, name, source):
        super().__init__()
        self.name, self.source = name, source
        self.weight = nn.Parameter(torch.randn(SHAPE))

    def forward(self, x, tape):
        if self.source == "a constant":
            source = torch.ones(SHAPE, dtype=x.dtype)
        else:
            source = (self.weight if self.source == "a weight" else fitted(x, SHAPE)).sigmoid() + 0.5
        if tape.replaying:
            drawn = tape.draws.pop(0)
            result = source * drawn if self.name in MULTIPLIERS else drawn
        else:
            result, drawn = draw(self.name, source)
            tape.draws.append(drawn)
        return x * (0.5 + fitted(result, x.shape).tanh())


def fitted(x, shape):
    """Repeat or crop the values of `x` until they have this shape."""
    if x.shape == shape:
        return x
    count = torch.Size(shape).numel()
    values = x.flatten() if x.numel() >= count else x.flatten().repeat(-(-count // x.numel()))
    return (values if len(values) == count else values[:count]).view(shape)


def faults_in(name, draws):
    """`draws` has one row for each micro batch of each replica and step."""
    rows = draws.flatten(1)
    apart = (rows[:, None] - rows).abs().amax(2) + torch.eye(len(rows))
    if apart.min() < 0.05:
        yield f"{name} repeats a draw"
    eager = torch.stack([draw(name, torch.ones(SHAPE))[1] for _ in draws])
    for statistic in (torch.tanh, lambda values: (2 * values).cos()):
        ours, theirs = statistic(draws), statistic(eager)
        if not (ours.mean() - theirs.mean()).abs() <= 6.5 * theirs.std() * (2 / theirs.numel()) ** 0.5 + 2e-3:
            yield f"{name} draws from another distribution"
