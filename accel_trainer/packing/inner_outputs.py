"""Finding out whether a loss reads a tensor from inside the model, as a forward hook gives. Those are not unpacked."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor


class InnerOutputs:
    """Notes the packed calls of one run of a loss function."""

    def __init__(self) -> None:
        self._returned: set[Any] = set()  # the autograd nodes of what the calls returned
        self._row_lengths: set[int] = set()

    def add_call(self, outputs: list[Tensor], tokens: int) -> None:
        # After an in-place change of a view, its graph leads to its base.
        tensors = [*outputs, *(each._base for each in outputs if each._base is not None)]
        self._returned.update(each.grad_fn for each in tensors if each.grad_fn is not None)
        self._row_lengths.update((tokens, tokens + 1))  # see `PackedRow.append_padding_token`

    def are_read_by(self, losses: list[Tensor]) -> bool:
        inside = {node for node, _ in _edges(self._returned, ())}
        starts = {each.grad_fn for each in losses if each.grad_fn is not None} - self._returned
        for node, number in _edges(starts, inside | self._returned):
            if node in inside and node not in self._returned and node.next_functions:
                shape = node._input_metadata[number].shape  # of the forward pass's output
                if len(shape) > 2 and shape[0] == 1 and not self._row_lengths.isdisjoint(shape[1:-1]):
                    return True
        return False


def _edges(starts: Iterable[Any], ends: Collection[Any]) -> Iterator[tuple[Any, int]]:
    """The edges of the backward graph from `starts`, without going past `ends`."""
    nodes = list(starts)
    known = set(nodes)
    while nodes:
        for node, number in nodes.pop().next_functions:
            if node is not None:
                yield node, number
                if node not in known and node not in ends:
                    known.add(node)
                    nodes.append(node)
