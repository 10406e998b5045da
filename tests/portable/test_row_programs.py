"""Graphs with row programs, against plain PyTorch and against the same graphs with torch's kernels."""

import copy
import math
from unittest import mock

import pytest
import torch
from helpers import Forward, options, precision, row_programs_everywhere
from torch import nn
from torch.nn import functional as F

from ipu_core import numerics
from ipu_core.models import ViT
from ipu_core.numerics.rows import choice
from ipu_core.portable import poptorch
from ipu_core.portable.poptorch._compiler import fusion, row_chains, sliced_head, tune
from ipu_core.portable.poptorch._compiler.graphs import copy_of

pytestmark = [
    pytest.mark.skipif("avx2" not in numerics.available_paths(), reason="row programs need AVX2"),
    pytest.mark.lax,
]
WIDTH = 20
HIDDEN = torch.ones(6, 6).triu(1).bool()


@pytest.fixture(autouse=True)
def everywhere(monkeypatch):
    monkeypatch.setattr(sliced_head, "LEAST_LOGITS", 0)
    with row_programs_everywhere():
        yield


@pytest.fixture
def graphs(monkeypatch):
    """Each graph as it runs, but with its row programs not yet chained."""
    found, chain = [], tune.chain_row_programs
    monkeypatch.setattr(tune, "chain_row_programs", lambda graph: found.append(copy_of(graph)) or chain(graph))
    return found


def names_in(graph):
    return [getattr(node.target, "__name__", "").partition(".")[0] for node in graph.nodes]


def heads(x):
    return x.unflatten(-1, (2, -1)).transpose(1, 2)


def attention(m, x, weigh=lambda scores: (scores * 0.25).masked_fill(HIDDEN, -math.inf).softmax(-1)):
    query, key, value = map(heads, m.wide(x).split(WIDTH, -1))
    return m.first((weigh(query @ key.transpose(2, 3)) @ value).transpose(1, 2).flatten(2))


def both(function):
    return lambda m, x: function(m.first(x), m.second(x))


def classes(x):
    return (x[..., 0].flatten().detach() * 1000).long() % WIDTH


def likelihood(**settings):
    return lambda m, x: F.cross_entropy(m.first(x).flatten(0, 1), classes(x), **settings)


# Each has something that a program must take in, or must leave alone.
BODIES = {
    "attention": attention,
    "stock attention": lambda m, x: F.scaled_dot_product_attention(*map(heads, m.wide(x).split(WIDTH, -1))),
    "block": lambda m, x: m.norm(x + m.second(F.gelu(m.first(m.norm(x))))),
    "gates": both(lambda a, b: F.silu(a) * F.gelu(b, approximate="tanh").relu()),
    "two products meet": both(lambda a, b: (a * 2 - b / 3) / (a * a + 1)),
    "needed before its group ends": lambda m, x: (lambda y: (y + 1) * m.second(y) + y.cumsum(1) + y)(m.first(x)),
    "an early view": lambda m, x: (lambda y: y.transpose(0, 1) + (y * 2).transpose(0, 1))(m.first(x)),
    "a result is broadcast": lambda m, x: m.first(x[:, :1].clone()) * m.second(x) + m.first(x[0]),
    "a result meets its own view": lambda m, x: (lambda y: y * y[:, :1] + y[..., :1] - y.flip(0))(m.first(x)),
    "a result meets its transpose": lambda m, x: (lambda y: y + y.t())(m.first(m.second.weight)),
    "other rows": lambda m, x: m.first(x).reshape(-1, 8).softmax(-1).reshape(x.shape) * m.second(x),
    "numbers for rows": both(lambda a, b: a * b.sum(-1, keepdim=True) + b.mean() - a.sum((0, 1))),
    "integers and alpha": both(lambda a, b: torch.add(a, b, alpha=3) * (a > 0) + (b > 0).long() - 2),
    "softmax over another dimension": lambda m, x: m.first(x).softmax(1) + m.second(x).log_softmax(-1),
    "norms of other kinds": both(lambda a, b: F.layer_norm(a, [WIDTH]) * F.layer_norm(b, [6, WIDTH])),
    "a norm's own moments": lambda m, x: math.prod(torch.native_layer_norm(m.first(x), [WIDTH], None, None, 0.1)),
    "a long run": lambda m, x: math.prod([(m.first(x) * 0.1 + 1)] * 40),
    "long rows": lambda m, x: (m.first(x) @ m.second.weight.repeat(1, 30)).softmax(-1),
    "five dimensions": lambda m, x: m.first(x).view(2, 2, 3, 2, WIDTH) * m.second(x[:2, :3]).view(2, 1, 3, 1, WIDTH),
    "joined products": both(lambda a, b: torch.cat([a, b], 1) * torch.cat([a.mT, a.mT], 2).mT),
    "joined to itself": lambda m, x: torch.cat([m.first(x)] * 2),
    "joined once": lambda m, x: torch.cat([m.first(x).transpose(1, 2), m.second(x).transpose(1, 2)], 2),
    "joined to another tensor": lambda m, x: torch.cat([m.first(x), x], -1),
    "read again by torch": lambda m, x: (lambda y: y[:1] * (y.cumsum(0) + y).softmax(-1).sin())(m.first(x)),
    "read twice by a program": lambda m, x: (lambda y: y.flip(0) @ m.second.weight + y + y[:1])(m.first(x)),
    "also an operand": lambda m, x: (lambda y: y @ m.second.weight + y)(m.first(x).detach()),
    "hidden views": lambda m, x: (
        (lambda y: torch.cat([y.unsafe_chunk(2)[0], y.softmax(-1)]))(x @ x[0].t()) @ m.first.weight[:6]
    ),
    "a gradient of zeros": both(lambda a, b: (a * 2).sgn().sum(-1, keepdim=True) * b),
    "zeros over zero": both(lambda a, b: (a - a.detach()).square().sqrt().sgn() + b),
    "mean likelihood": likelihood(ignore_index=3),
    "summed likelihood": likelihood(reduction="sum", label_smoothing=0.1),
    "one gradient for two weights": lambda m, x: m.first(m.first(x).relu()) * (m.norm.weight + m.norm.bias),
    "tied table": lambda m, x: F.linear(F.embedding(classes(x), m.first.weight, padding_idx=2), m.first.weight),
    "by frequency": lambda m, x: F.embedding(classes(x), m.first.weight, scale_grad_by_freq=True) @ x[0].t(),
}


def layers():
    sizes = {"first": WIDTH, "second": WIDTH, "wide": 3 * WIDTH}
    norm = nn.LayerNorm(WIDTH)
    nn.init.normal_(norm.weight)
    return {"norm": norm, **{name: nn.Linear(WIDTH, size) for name, size in sizes.items()}}


def assert_trains_as_plain_pytorch(model, *inputs):
    plain = copy.deepcopy(model)
    expected = torch.stack([plain(*micro_batch) for micro_batch in zip(*(each.chunk(2) for each in inputs))])
    expected.mean().backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    losses = poptorch.trainingModel(model, options(1, 2), torch.optim.SGD(model.parameters(), lr=1))(*inputs)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-5)
    for key, value in plain.state_dict().items():
        torch.testing.assert_close(model.state_dict()[key], value, rtol=1e-5, atol=1e-5 * max(1, value.abs().max()))


@pytest.mark.parametrize("name", BODIES)
def test_losses_and_gradients_are_plain_pytorchs(name, graphs):
    def forward(self, x):
        result = BODIES[name](self, x)
        return poptorch.identity_loss((result * result.detach().cos()).mean(), "none")

    assert_trains_as_plain_pytorch(Forward(forward, **layers()), torch.randn(8, 6, WIDTH))
    assert "row_program" in names_in(graphs[0])


def test_a_transformer_is_left_with_no_matmul_norm_softmax_or_copy_of_torchs(graphs):
    model = Forward(lambda m, x: poptorch.identity_loss(m.norm(attention(m, x)).sin(), "sum"), **layers())
    assert_trains_as_plain_pytorch(model, torch.randn(8, 6, WIDTH))
    left = set(names_in(graphs[0]))
    assert not left & {"addmm", "mm", "bmm", "cat", "native_layer_norm", "_softmax", "fill_part"}


def language_model(bias, finish=lambda loss: loss):
    def forward(self, tokens):
        logits = self.head(self.table(tokens)).flatten(0, 1)
        slices = zip(logits.split(5), tokens.flatten().roll(1).split(5))
        losses = [F.cross_entropy(some.float(), targets, reduction="none") for some, targets in slices]
        return poptorch.identity_loss(finish(torch.cat(losses).sum()), "none")

    model = Forward(forward, table=nn.Embedding(50, 8), head=nn.Linear(8, 50, bias=bias))
    model.head.weight = model.head.weight if bias else model.table.weight
    return model


def most_logits_alive(graph):
    """The most rows of 50 that exist at once, but for the weights' gradients."""
    alive, most, order = {}, 0, {node: place for place, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        value = node.meta.get("val")
        if torch.is_tensor(value) and value.dim() > 1 and value.shape[-1] == 50 and len(value) != 8:
            alive[node] = value.numel() // 50
        most = max(most, sum(alive.values()))
        alive = {each: rows for each, rows in alive.items() if any(order[user] > order[node] for user in each.users)}
    return most


@pytest.mark.parametrize("bias", [False, True])
def test_a_head_whose_loss_is_taken_in_slices_never_has_all_its_logits(bias, graphs, monkeypatch):
    tokens = torch.randint(50, (8, 6))
    assert_trains_as_plain_pytorch(language_model(bias), tokens)
    monkeypatch.setenv(choice.VARIABLE, "torch")
    assert_trains_as_plain_pytorch(language_model(bias), tokens)
    assert most_logits_alive(graphs[0]) <= 10
    assert most_logits_alive(graphs[1]) >= 24


@pytest.mark.parametrize("finish", [torch.log, lambda loss: loss * (torch.rand(()) < 2)], ids=["the loss", "a draw"])
def test_a_sliced_head_whose_gradient_waits_for(finish):
    assert_trains_as_plain_pytorch(language_model(True, finish), torch.randint(50, (8, 6)))


def after_two_updates(start, *inputs, stochastic=True):
    """Losses, weights and counts of rounding."""
    model = copy.deepcopy(start)
    optimizer = poptorch.optim.SGD(model.parameters(), lr=2**-6, accum_type=torch.float)
    executor = poptorch.trainingModel(model, precision(stochastic, accumulation=2), optimizer)
    losses = [executor(*inputs) for _ in range(2)]
    tally = executor._compiled.program.arithmetic.gradients
    return losses, dict(model.state_dict()), executor._numerics_stats(), repr(tally)


def with_each_matmul(monkeypatch, start, *inputs, stochastic=True):
    found = []
    for matmul in ("own", "torch"):
        monkeypatch.setenv(choice.VARIABLE, matmul)
        found.append(after_two_updates(start, *inputs, stochastic=stochastic))
    return found


def are_same(ours, theirs):
    tensors = zip([*ours[0], *ours[1].values()], [*theirs[0], *theirs[1].values()])
    return all(torch.equal(*pair) for pair in tensors) and ours[2:] == theirs[2:]


def vit():
    net = ViT(1, 4, 3, layers=1, width=8, heads=2, mlp_width=8, patch_size=2, dropout=0.2, attention_dropout=0.2)
    return Forward(lambda m, x: poptorch.identity_loss(m.net(x).float().sin(), "sum"), net=net), torch.randn(4, 1, 4, 4)


def masked_attention():
    def forward(self, x):
        mask = torch.zeros(6, 6, dtype=x.dtype).masked_fill(HIDDEN, -math.inf)
        return poptorch.identity_loss(attention(self, x, lambda scores: (scores + mask).softmax(-1)).float(), "mean")

    return Forward(forward, **layers()), torch.randn(2, 6, WIDTH)


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        vit,
        masked_attention,
        lambda: (language_model(False), torch.randint(50, (4, 6))),
        lambda: (language_model(True), torch.randint(50, (4, 6))),
    ],
    ids=["vit with dropout", "masked attention", "tied head", "sparse table"],
)
def test_every_rounding_and_draw_keeps_its_place_and_its_bits(build, stochastic, monkeypatch, graphs):
    """A float32 sum's last bit now and then decides a rounding, and all that follows. So most seeds agree, not all.

    With one rounding lost, or given other bits, none would.
    """

    def agrees(seed):
        torch.manual_seed(seed)
        model, x = build()
        x = x.half() if x.is_floating_point() else x
        return are_same(*with_each_matmul(monkeypatch, model.half(), x, stochastic=stochastic))

    assert any(map(agrees, range(12)))
    assert names_in(graphs[0]).count("round_result") < names_in(graphs[1]).count("round_result") - 3


def two_blocks():
    def forward(self, x):
        for _ in range(2):
            x = BODIES["block"](self, x + F.dropout(attention(self, x), 0.1))
        return poptorch.identity_loss(x.float().sin(), "mean")

    return Forward(forward, **layers()), torch.randn(4, 6, WIDTH)


@pytest.mark.parametrize("dtype", [torch.float, torch.half], ids=str)
@pytest.mark.parametrize("build", [vit, masked_attention, two_blocks])
def test_chains_change_no_bit_wherever_they_are_cut(build, dtype, monkeypatch):
    (model, x), found, calls, as_function = build(), [], [], tune.as_function

    def counting(graph):
        calls.append(sum(name.startswith("row_program") for name in names_in(graph)))
        return as_function(graph)

    monkeypatch.setattr(tune, "as_function", counting)
    for most in (-1, 300, 1000, 1 << 23):
        monkeypatch.setattr(row_chains, "_MOST_ELEMENTS", most)
        found.append(after_two_updates(model.to(dtype), x.to(dtype)))
    assert all(are_same(each, found[0]) for each in found[1:])
    assert calls[-1] <= calls[0] / 2


@pytest.mark.parametrize(("matmul", "dropout", "fused"), [("own", 0, 1), ("own", 0.1, 2), ("torch", 0, 2)])
def test_heavy_matmuls_run_one_micro_batch_at_a_time_unless_that_changes_the_draws(matmul, dropout, fused, monkeypatch):
    monkeypatch.setenv(choice.VARIABLE, matmul)
    with mock.patch.object(fusion, "_MEAN_RESULT_ELEMENTS", 1 << 18):
        model = Forward(lambda m, x: F.dropout(m.layer(x), dropout, training=dropout > 0), layer=nn.Linear(512, 512))
        executor = poptorch.inferenceModel(model, options(2))
        executor(torch.randn(128, 512))
    assert executor._runtime_state()["fused_micro_batches"] == fused


def test_a_changed_buffer_is_read_before_it_is_written():
    def forward(self, x):
        result = self.first(x) + self.shift
        self.shift.add_(1)
        return result * self.shift

    model, x = Forward(forward, **layers()), torch.randn(6, WIDTH)
    model.register_buffer("shift", torch.randn(WIDTH))
    plain, executor = copy.deepcopy(model), poptorch.inferenceModel(model)
    for _ in range(2):
        torch.testing.assert_close(executor(x), plain(x))


def tables(forward):
    sizes = {"first": 60, "second": 60, "mixer": WIDTH}
    return Forward(forward, **{name: nn.Embedding(size, WIDTH) for name, size in sizes.items()})


@pytest.mark.parametrize(
    "addend", [lambda m: m.second.weight, lambda m: m.second.weight @ m.mixer.weight], ids=["a table", "a product"]
)
def test_a_tables_gradient_that_has_another_use_is_counted_once(addend, monkeypatch):
    def forward(self, tokens):
        return poptorch.identity_loss(F.embedding(tokens, self.first.weight + addend(self)).float().sin(), "sum")

    ours, theirs = with_each_matmul(monkeypatch, tables(forward).half(), torch.randint(60, (2, 6)))
    assert ours[2:] == theirs[2:]


@pytest.mark.parametrize(
    "slices",
    [lambda y: [each for part in y.split(12) for each in part.split(5)], lambda y: y.split(5)[1:]],
    ids=["of slices", "of which one is unused"],
)
def test_slices_are_rounded_and_counted_as_the_whole_product(slices, monkeypatch):
    layer = nn.Linear(1, WIDTH, bias=False)  # With one term, the order of sums decides nothing.
    model, x = Forward(lambda m, x: torch.cat(slices(m.layer(x))), layer=layer).half(), torch.randn(24, 1).half()
    found = []
    for matmul in ("own", "torch"):
        monkeypatch.setenv(choice.VARIABLE, matmul)
        executor = poptorch.inferenceModel(model, precision(stochastic=True))
        found.append((executor(x).tolist(), repr(executor._compiled.program.arithmetic._activations)))
    assert found[0] == found[1]


def test_a_gradient_that_autograd_knows_to_be_zero_can_be_rounded():
    model = Forward(lambda m, x: poptorch.identity_loss((m.first(x) * 2).sgn().mean(), "none"), **layers()).half()
    weights = after_two_updates(model, torch.randn(4, 6, WIDTH).half())[1]
    torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0, atol=0)


def test_a_weight_may_be_used_more_often_than_python_can_recurse():
    def forward(self, x):
        return poptorch.identity_loss(sum([x * self.weight for _ in range(520)]), "mean")

    model = Forward(forward, weight=nn.Parameter(torch.randn(2, WIDTH)))
    assert_trains_as_plain_pytorch(model, torch.randn(4, WIDTH))
