"""Branches, loops, sequences and optional values. A sequence is a list, and no value is None."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..tensors import TORCH_DTYPES
from .table import Subgraph, ints, op, require


@op("If", any_dtype=True)
def branch(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> Any:
    return tuple((then_branch if condition.item() else else_branch).run(()))


def _stacked(body: Subgraph, steps: list[list[Tensor]], count: int) -> list[Tensor]:
    """Of the body's last outputs. After no step at all, only the file can tell their shapes."""
    if steps:
        return [torch.stack(parts) for parts in zip(*steps, strict=True)]
    return [
        torch.zeros(
            [0, *(size if isinstance(size, int) else 0 for size in value.shape or ())],
            dtype=TORCH_DTYPES.get(value.dtype),
        )
        for value in body.graph.outputs[len(body.graph.outputs) - count :]
    ]


@op("Loop", any_dtype=True)
def loop(
    trips: Tensor | None = None, condition: Tensor | None = None, *state: Any, body: Subgraph
) -> Any:
    goes_on, steps = torch.tensor(True) if condition is None else condition, []
    for trip in itertools.count() if trips is None else range(int(trips)):
        if (condition is not None or trips is None) and not goes_on.item():
            break
        goes_on, *made = body.run((torch.tensor(trip), goes_on, *state))
        state = tuple(made[: len(state)])
        steps.append(made[len(state) :])
    return *state, *_stacked(body, steps, len(body.graph.outputs) - 1 - len(state))


@op("Scan")
def scan(
    *args: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
) -> Any:
    require(opset >= 9)

    def each(tensors: Sequence[Tensor], axes: Sequence[int], directions: Sequence[int]) -> Any:
        zeros = [0] * len(tensors)
        return zip(tensors, axes or zeros, directions or zeros, strict=True)

    state, steps = list(args[:-num_scan_inputs]), []
    scanned = each(args[-num_scan_inputs:], scan_input_axes, scan_input_directions)
    rows = [x.unbind(axis)[:: -1 if backwards else 1] for x, axis, backwards in scanned]
    for items in zip(*rows, strict=True):
        made = body.run((*state, *items))
        state = made[: len(state)]
        steps.append(made[len(state) :])
    stacks = _stacked(body, steps, len(body.graph.outputs) - len(state))
    placed = each(stacks, scan_output_axes, scan_output_directions)
    return *state, *((x.flip(0) if back else x).movedim(0, axis) for x, axis, back in placed)


@op("SequenceMap", any_dtype=True)
def sequence_map(*args: Any, body: Subgraph) -> Any:
    steps = [
        body.run([arg[i] if isinstance(arg, list) else arg for arg in args])
        for i in range(len(args[0]))
    ]
    return tuple([step[i] for step in steps] for i in range(len(body.graph.outputs)))


@op("SequenceConstruct SequenceEmpty", any_dtype=True)
def sequence(*items: Any, dtype: int = 0) -> list[Any]:
    return list(items)


@op("SequenceAt", any_dtype=True)
def sequence_at(items: list[Any], position: Tensor) -> Any:
    return items[int(position)]


@op("SequenceInsert", any_dtype=True)
def sequence_insert(items: list[Any], item: Any, position: Tensor | None = None) -> list[Any]:
    place = len(items) if position is None else int(position)
    return [*items[:place], item, *items[place:]]


@op("SequenceErase", any_dtype=True)
def sequence_erase(items: list[Any], position: Tensor | None = None) -> list[Any]:
    rest = list(items)
    del rest[-1 if position is None else int(position)]
    return rest


@op("SequenceLength", any_dtype=True)
def sequence_length(items: list[Any]) -> Tensor:
    return torch.tensor(len(items))


@op("SplitToSequence")
def split_to_sequence(
    x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if sizes is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    return list(x.split(ints(sizes) if sizes.dim() else int(sizes), axis))


@op("ConcatFromSequence")
def concat_from_sequence(items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(items, axis) if new_axis else torch.cat(items, axis)


@op("Optional OptionalGetElement", any_dtype=True)
def optional(value: Any = None, *, type: Any = None) -> Any:
    return value


@op("OptionalHasElement", any_dtype=True)
def has_element(value: Any = None) -> Tensor:
    return torch.tensor(value is not None)
