"""Random chains of row programs, against the same steps in torch."""

import numpy as np
import pytest
import torch

from ipu_core.numerics import available_paths
from ipu_core.numerics.rows import Chain, Kernel, Link, Op, Output, Program, chain, current_library

pytestmark = pytest.mark.skipif("avx2" not in available_paths(), reason="row programs need AVX2")
SIDE = 6
SHAPES = [(SIDE, SIDE), (2, SIDE // 2, SIDE)]


def square(tensor):
    return tensor.reshape(SIDE, SIDE)


def link(shape, arguments, multiplies=False, donates=False):
    """Gives a - b, or a @ b, and the sums of that's columns."""
    program = Program(shape)
    value = program.multiply() if multiplies else program.step(Op.SUBTRACT, program.read(shape), program.read(shape))
    program.write_column_sums(program.write(value, shape), [SIDE])
    view = square if multiplies else lambda tensor: tensor.reshape(shape)
    kernel = Kernel(current_library(), program, [view, view], {0: 0} if donates else None)
    return Link(kernel, arguments, kernel.outputs)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_chain_gives_torchs_values_and_keeps_those_of_earlier_calls(seed):
    rng = np.random.default_rng(seed)
    links, steps, alive = [], [], [0, 1, 2]
    for number in range(3, 3 + 2 * rng.integers(2, 12), 2):
        a, b = rng.choice(alive, 2, replace=False).tolist()
        multiplies, shape = rng.random() < 0.3, SHAPES[rng.integers(2)]
        donates = not multiplies and a > 2 and rng.random() < 0.5
        alive = [each for each in alive if not (donates and each == a)] + [number]
        links.append(link(shape, [a, b], multiplies, donates))
        steps.append((torch.matmul if multiplies else torch.sub, a, b, shape))
    wanted = [each for each in (*alive[3:], *range(4, number + 2, 2)) if each >= number or rng.random() < 0.3]
    run, calls = Chain(current_library(), 3, links, wanted), []
    for layout in (torch.clone, torch.t, torch.clone):  # Torch must copy some transposed arguments.
        given = [layout(torch.from_numpy(rng.standard_normal((SIDE, SIDE), np.float32) / 3)) for _ in range(3)]
        values = [each.clone() for each in given]
        for function, a, b, shape in steps:
            result = function(square(values[a]), square(values[b]))
            values += [result.view(shape), result.sum(0)]
        calls.append(([*given, *run(*given)], [*values[:3], *(values[each] for each in wanted)]))
    for found, expected in calls:
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_long_chain_takes_no_more_memory_than_a_short_one(monkeypatch):
    made, new_floats = [], chain._new_floats
    monkeypatch.setattr(chain, "_new_floats", lambda shape: made.append(shape) or new_floats(shape))
    links = [link(SHAPES[0], [max(0, number - 2), 0]) for number in range(1, 41, 2)]
    (last,) = Chain(current_library(), 1, links, [39])(torch.ones(SIDE, SIDE))
    assert last.unique().tolist() == [-19] and sorted(made) == [(SIDE,), SHAPES[0], SHAPES[0]]


def test_an_empty_output_is_filled_in_parts():
    def filling(half):
        program = Program((SIDE // 2, SIDE))
        program.copy_to(program.read((SIDE // 2, SIDE)), program.read((SIDE // 2, SIDE)), by_columns=False)
        return Link(Kernel(current_library(), program, [lambda whole: whole[half::2], lambda x: x]), [2, half], [])

    links = [Link(None, [], [Output(SHAPES[0], None)]), filling(0), filling(1)]
    run = Chain(current_library(), 2, links, [2])
    for halves in (torch.randn(2, SIDE // 2, SIDE), torch.randn(SIDE, SIDE // 2, 2).permute(2, 1, 0)):
        assert torch.equal(run(*halves)[0], square(halves.transpose(0, 1)))
