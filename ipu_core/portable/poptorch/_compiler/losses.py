"""Finding the loss: the one marked value that feeds no other marked value."""

from __future__ import annotations

from collections import defaultdict

from torch import Tensor, fx
from torch.nn import functional as F

from .._recording import Recording
from ..poptorch_core import Error
from .graphs import is_mutation, is_view

LOSS_FUNCTIONS = {
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.cosine_embedding_loss,
    F.cross_entropy,
    F.ctc_loss,
    F.hinge_embedding_loss,
    F.kl_div,
    F.l1_loss,
    F.margin_ranking_loss,
    F.mse_loss,
    F.nll_loss,
    F.poisson_nll_loss,
    F.smooth_l1_loss,
    F.soft_margin_loss,
    F.triplet_margin_loss,
}

_REMEDY = "Wrap the value to train on in poptorch.identity_loss()."


def find_loss(recording: Recording, needs_gradient: bool = True) -> Tensor:
    upstream = _marks_that_feed_marks(recording.graph, {mark.node for mark in recording.losses})
    final = [mark.value for mark in recording.losses if mark.node not in upstream]
    if not final:
        raise Error(f"Couldn't find a loss in the graph. {_REMEDY}")
    if len(final) > 1:
        raise Error(f"Multiple independent losses ({len(final)}) were found in the graph. {_REMEDY}")
    (loss,) = final
    if loss.numel() != 1:
        raise Error(f'The loss must hold one element, but has shape {tuple(loss.shape)}. Reduce it by "mean" or "sum".')
    if needs_gradient and not loss.requires_grad:
        raise Error("The loss depends on no trainable parameter, so there is nothing to train.")
    return loss


def _marks_that_feed_marks(graph: fx.Graph, marks: set[fx.Node]) -> set[fx.Node]:
    # Marks are followed by memory and not by node, since `total[0] = loss` writes through a view.
    owner: dict[fx.Node, fx.Node] = {}
    reached_by: dict[fx.Node, set[fx.Node]] = defaultdict(set)
    upstream: set[fx.Node] = set()
    for node in graph.nodes:
        sources = node.all_input_nodes
        owner[node] = owner[sources[0]] if is_view(node) or is_mutation(node) else node
        reached = reached_by[owner[node]]
        reached.update(*(reached_by[owner[source]] for source in sources))
        if node in marks:
            upstream |= reached
            reached.add(node)
    return upstream
