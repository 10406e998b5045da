"""Training a random model on the portable PopTorch and in eager PyTorch, and comparing the two."""

import collections
import warnings

import torch
from model_draws import faults_in
from random_models import OPTIMIZERS, Model, batch_for, executor_for

from ipu_core.portable import poptorch
from ipu_core.portable.poptorch._compiler import fusion

# `verdict` is matched, sensitive, refused or differing. `fused` has the overloads that ran on fused micro batches.
Outcome = collections.namedtuple("Outcome", "verdict reason fused", defaults=("", frozenset()))
Call = collections.namedtuple("Call", "before inputs losses features draws after")
# By `half`: the error allowed, as a share of a result's norm, and the relative size of one rounding.
TOLERANCE = {False: 1e-4, True: 2e-2}
ROUNDING = {False: 2.0**-23, True: 2.0**-10}
DISTURBED_RUNS = 12


def compare(case):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _compare(case)


def _compare(case):
    executor = executor_for(case)
    try:
        calls = [_call(executor, case) for _ in range(case.calls)]
    except poptorch.Error as error:
        return Outcome("refused", str(error))
    program = executor._compiled.program
    fused = fusion.overloads_in(program._trace.graph) if program.fused > 1 else set()

    names = [piece[0] for piece in case.pieces if not isinstance(piece, str)]
    for name, draws in zip(names, zip(*(call.draws for call in calls))):
        for fault in faults_in(name, torch.cat(draws)):
            return Outcome("differing", fault)

    expected = _eager(case, calls)
    errors = {key: _distance(ours, theirs) for key, (ours, theirs, _) in expected.items()}
    wrong = [key for key, (_, _, allowed) in expected.items() if not errors[key] <= allowed]
    if not wrong:
        return Outcome("matched", fused=fused)
    # A value within a rounding of a ReLU's kink, say, may fall on either side. Then eager disagrees with itself too.
    reason = f"{wrong[0]} is off by {errors[wrong[0]]:.3g}, where {expected[wrong[0]][2]:.3g} is allowed"
    for _ in range(DISTURBED_RUNS):
        disturbed = _eager(case, calls, _disturbance(case))
        wrong = [key for key in wrong if not errors[key] <= 3 * _distance(disturbed[key][1], expected[key][1])]
        if not wrong:
            return Outcome("sensitive", reason)
    return Outcome(
        "differing", f"{wrong[0]} is off by {errors[wrong[0]]:.3g}, where {expected[wrong[0]][2]:.3g} is allowed"
    )


def _call(executor, case):
    before, inputs, generator = _state(executor.model), batch_for(case), torch.get_rng_state()
    losses, features, draws = executor(*inputs)
    assert torch.equal(generator, torch.get_rng_state()), "The executor drew from the host's generator."
    draws = [torch.stack(each.chunk(case.micro_batches)) for each in draws]
    return Call(before, inputs, losses, features, draws, _state(executor.model))


def _state(model):
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def _distance(a, b):
    return (a.double().flatten() - b.double().flatten()).norm().item()


def _disturbance(case):
    def disturb(x):
        moved = x.detach() + x.detach() * torch.randn_like(x) * ROUNDING[case.half] * (1 if case.half else 4)
        return x + ((moved.half().float() if case.half else moved) - x.detach())

    return disturb


def _eager(case, calls, disturb=None):
    """Our result, eager's and the distance allowed, by name.

    Each call starts from the executor's weights, so that differences in the last bits do not grow.
    """
    generator = torch.get_rng_state()
    model = Model(case) if case.training else Model(case).eval()
    torch.set_rng_state(generator)
    model.load_state_dict(calls[0].before)
    optimizer = OPTIMIZERS[case.optimizer](torch.optim, model.parameters())
    buffers = [[each.clone() for each in model.buffers()] for _ in range(case.replicas)]
    tolerance, rounding, results = TOLERANCE[case.half], ROUNDING[case.half], {}
    for number, call in enumerate(calls, start=1):
        for name, parameter in model.named_parameters():
            start = call.before[name].float()
            parameter.data.copy_(disturb(start) if disturb else start)
        outputs = _eager_call(case, model, optimizer, buffers, call, disturb)
        for name, ours, theirs in zip(("losses", "features"), (call.losses, call.features), outputs):
            results[f"call {number}'s {name}"] = ours, theirs, tolerance * (theirs.norm().item() + 0.01)
        after = _state(model)
        changes = {name: _distance(value, call.before[name]) for name, value in after.items()}
        for name, value in after.items():
            # A weight is judged by its change. One whose gradient cancels out changes by the others' roundings.
            allowed = tolerance * (changes[name] + 0.01 * max(changes[each] for each, _ in model.named_parameters()))
            roundings = case.iterations if name in dict(model.named_parameters()) else case.micro_batches * number
            allowed += 2 * rounding * roundings**0.5 * value.float().norm().item()
            results[f"{name} after call {number}"] = call.after[name], value, allowed
    return results


def _eager_call(case, model, optimizer, buffers, call, disturb):
    inputs = [(each.float() if each.is_floating_point() else each).chunk(case.micro_batches) for each in call.inputs]
    per_update, outputs = case.accumulation * case.replicas, []
    for index, micro_batch in enumerate(zip(*inputs)):
        own_buffers = buffers[index % case.replicas]
        _copy(model.buffers(), own_buffers)
        loss, features, _ = model(*micro_batch, [each[index] for each in call.draws], disturb)
        outputs.append((loss.detach(), features.detach()))
        if case.training:
            (loss / (per_update if case.mean else 1)).backward()
            if (index + 1) % per_update == 0:
                optimizer.step()
                optimizer.zero_grad()
        _copy(own_buffers, model.buffers())
    _copy(model.buffers(), buffers[0])
    return [torch.stack(each) for each in zip(*outputs)]


def _copy(destinations, sources):
    for destination, source in zip(destinations, sources):
        destination.detach().copy_(source)
