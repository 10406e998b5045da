"""Cutting a rounded graph into each process's forward and backward piece, and finding what passes between them."""

from __future__ import annotations

import operator
from typing import Any, Collection, Iterable, Mapping, NamedTuple, Sequence

import torch
from torch import fx

from .._compiler.graphs import aten, is_mutation, is_random, is_view, operations, placeholders, shape_of
from .._compiler.trace import Trace
from .parts import PART, Spread


class Piece(NamedTuple):
    """A graph from the values of `takes` to those of `gives`, which are nodes of the whole graph."""

    graph: fx.Graph
    takes: list[fx.Node]
    gives: list[fx.Node]


def owners_of_trained(trace: Trace, spread: Spread) -> dict[int, int]:
    """For each trained weight's place in the state, the process that updates it: the first that uses it."""
    sources, results = placeholders(trace.graph), _results(trace.graph)
    return {
        place: min(
            spread.process_of(node.meta[PART]) for node in (*sources[place].users, gradient) if PART in node.meta
        )
        for place, gradient in zip(trace.trained, results[len(trace.outputs) :])
    }


class Cut:
    """Every process works out the same cut. All have the graph's inputs and constants, and draw for themselves."""

    def __init__(
        self, graph: fx.Graph, trace: Trace, spread: Spread, owners: Mapping[int, int], plain: Collection[int]
    ) -> None:
        """`graph` is changed. `plain` has the places of the weights whose gradients are summed without rounding."""
        self._graph, self._spread = graph, spread
        self.sources = placeholders(graph)
        self._weights = set(self.sources[: trace.parameter_count])
        count = spread.processes
        self._label_new_nodes()
        # For each changed buffer's place in the state, the process that changes it.
        self.writers = {place: self._keep_old_value(place, trace.state_names[place]) for place in trace.changed_state}
        results = _results(graph)
        self.outputs = results[: len(trace.outputs)]  # They all travel to the last process.
        # For each process, by place in the state: the gradients, or terms of them, that it accumulates.
        self.gradients: list[dict[int, fx.Node]] = [{} for _ in range(count)]
        for place, gradient in zip(trace.trained, results[len(trace.outputs) :]):
            terms = self._terms(gradient, owners[place]) if place in plain else {}
            for process, term in (terms or {owners[place]: gradient}).items():
                self.gradients[process][place] = term
        self._drop_unused_sums(results[len(trace.outputs) :])
        self.draws = [node for node in operations(graph) if is_random(node)]
        # For each part, the values that arrive from the part before it.
        self.arriving: list[list[fx.Node]] = [[] for _ in range(2 * count + 1)]
        self._members: list[set[fx.Node]] = [set() for _ in range(2 * count)]
        self._takes: list[list[fx.Node]] = [[] for _ in range(2 * count)]
        self._gives: list[list[fx.Node]] = [[] for _ in range(2 * count)]
        self._order = {node: number for number, node in enumerate(graph.nodes)}
        for part in reversed(range(2 * count)):
            self._find_members(part)

    def piece(self, part: int) -> Piece:
        graph, copies = fx.Graph(), {}
        for number, node in enumerate(self._takes[part]):
            copies[node] = graph.placeholder(f"value_{number}")
            copies[node].meta["val"] = node.meta["val"]
        for node in self._in_order(self._members[part]):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in self._gives[part]])
        return Piece(graph, self._takes[part], self._gives[part])

    def places_read(self, process: int) -> set[int]:
        """Among the graph's placeholders."""
        taken = {*self._takes[process], *self._takes[self._spread.backward_of(process)]}
        return {place for place, node in enumerate(self.sources) if node in taken}

    def _label_new_nodes(self) -> None:
        """A product's operand is rounded where it is first needed. Results that come as a tuple cannot travel."""
        first_use: dict[fx.Node, int] = {}
        for node in reversed(operations(self._graph)):
            uses = [first_use[user] for user in node.users if user in first_use]
            if PART not in node.meta:
                node.meta[PART] = min(uses, default=0)
            first_use[node] = min(uses) if uses and is_view(node) else node.meta[PART]
        for node in operations(self._graph):
            if node.target is operator.getitem:
                node.meta[PART] = node.all_input_nodes[0].meta[PART]

    def _keep_old_value(self, place: int, name: str) -> int:
        """A buffer changes at the end of its forward piece, and again before that micro batch's backward piece."""
        buffer = self.sources[place]
        writes = [user for user in buffer.users if is_mutation(user) and user.args[0] is buffer]
        part = writes[0].meta[PART]
        if part >= self._spread.processes:
            raise self._spread.refusal(f"a backward pass that changes the buffer {name}")
        if any(user.meta.get(PART, part) < part for user in buffer.users):
            raise self._spread.refusal(f"a model that changes the buffer {name} after an earlier process has used it")
        with self._graph.inserting_after(self.sources[-1]):
            old = self._graph.call_function(aten.clone.default, (buffer,))
        old.meta.update({"val": buffer.meta["val"], PART: part})
        buffer.replace_all_uses_with(old, lambda user: user is not old and user not in writes)
        return part

    def _terms(self, gradient: Any, owner: int) -> dict[int, fx.Node]:
        """The two of a tied weight, by process. Each can be accumulated where it is made, and sent once a step."""
        is_sum = gradient.target is aten.add.Tensor and not gradient.kwargs and len(gradient.all_input_nodes) == 2
        if not is_sum or gradient.meta["val"].dtype != torch.float32 or len(gradient.users) > 1:
            return {}
        if any(PART not in term.meta or shape_of(term) != shape_of(gradient) for term in gradient.args):
            return {}
        terms = {self._spread.process_of(term.meta[PART]): term for term in gradient.args}
        return terms if len(terms) == 2 and owner in terms else {}

    def _drop_unused_sums(self, gradients: Sequence[fx.Node]) -> None:
        kept = [node for each in self.gradients for node in each.values()]
        output: Any = next(iter(reversed(self._graph.nodes)))
        output.args = ([*self.outputs, *kept],)
        for node in set(gradients) - set(kept):
            self._graph.erase_node(node)

    def _find_members(self, part: int) -> None:
        """After those of all later parts, which have said what they need of this one."""
        spread, process = self._spread, self._spread.process_of(part)
        own = [node for node in operations(self._graph) if node.meta[PART] == part and not is_view(node)]
        wanted = self.outputs if part == spread.processes - 1 else []
        wanted = list(self.gradients[process].values()) if part >= spread.processes else wanted
        # The gradients come last, where tuning looks for them.
        gives = self._gives[part] = [*self._in_order(set(self._gives[part])), *wanted]
        members, takes, draws = self._members[part], set(), set(self.draws)
        waiting = [*gives, *(node for node in own if node not in draws)]
        while waiting:
            node = waiting.pop()
            is_ours = self._is_made_anew(node, process) if is_view(node) else node.meta.get(PART) == part
            if not is_ours or node in draws:
                takes.add(node)
            elif node not in members:
                members.add(node)
                waiting += node.all_input_nodes
        self._takes[part] = self._in_order(takes)
        for node in self._takes[part]:
            if node.op != "placeholder":
                self._fetch(node, part, is_drawn=node in draws)

    def _is_made_anew(self, view: fx.Node, process: int) -> bool:
        """A view is taken again wherever it is used, unless it is of a weight that only another process may hold."""
        base = view
        while is_view(base):
            base = base.all_input_nodes[0]
        return base not in self._weights or self._spread.process_of(view.meta[PART]) == process

    def _fetch(self, node: fx.Node, part: int, is_drawn: bool) -> None:
        """Have a value travel from process to process until it reaches that of `part`."""
        spread, made = self._spread, node.meta[PART]
        if made > part or not torch.is_tensor(node.meta.get("val")):
            raise spread.refusal(f"this model, since {node.name} cannot reach a stage that needs it")
        if not is_drawn:
            self._gives[made].append(node)
        start, end = spread.process_of(made), spread.process_of(part)
        if end < start and not node.meta["val"].is_floating_point():
            raise spread.refusal(f"this model, whose backward pass hands the integers of {node.name} to another stage")
        for receiver in [*range(start + 1, end + 1), *map(spread.backward_of, range(end, start))]:
            if node not in self.arriving[receiver]:
                self.arriving[receiver].append(node)

    def _in_order(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        return sorted(nodes, key=self._order.__getitem__)


def _results(graph: fx.Graph) -> list[fx.Node]:
    output: Any = next(iter(reversed(graph.nodes)))
    return list(output.args[0])
