"""A node of an exported program, as the rules for exponents need to know it."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from .._torch_private import fx
from .exponents import Call

aten = torch.ops.aten
SUMS: dict[Any, Any] = {aten.mean.dim: aten.sum.dim_IntList, aten.mean.default: aten.sum.default}
# The types of the parameters that take a fraction in place of any number.
_REAL = ("Tensor", "number", "float")


def _results(node: Node, value: int) -> list[int | None]:
    """The parts of a tuple are one value. Those that are floats, and are read, count."""
    made = node.meta.get("val")
    if not isinstance(made, list | tuple):
        return [value]
    if any(reader.target is not operator.getitem for reader in node.users):
        read = set(range(len(made)))
    else:
        read = {fx.argument(reader, 1) % len(made) for reader in node.users if reader.users}
    return [
        value if i == 0 or (i in read and torch.is_tensor(x) and x.is_floating_point()) else None
        for i, x in enumerate(made)
    ]


def _count(mean: Node) -> int:
    operand, axes = (fx.argument(mean, key) for key in fx.keys_of(mean)[:2])
    shape = operand.meta["val"].shape
    sizes = (
        [shape[axis] for axis in axes] if shape and isinstance(axes, Sequence) and axes else shape
    )
    return math.prod(sizes) if all(isinstance(size, int) for size in sizes) else 0


def call_of(node: Node, results: list[int]) -> Call:
    if node.op == "placeholder":
        return Call()
    if node.op == "output":
        return Call("store", [*results], {0})
    call = Call(str(node.target), _results(node, results[0]) if results else [None], {0})
    schema = fx.schema_of(node)
    if schema is None or not schema.name.startswith("aten::"):
        return call
    call.op, call.overload = schema.name.removeprefix("aten::"), schema.overload_name
    call.given = set()
    for position, (key, parameter) in enumerate(
        zip(fx.keys_of(node), schema.arguments, strict=True)
    ):
        given = fx.argument(node, key)
        given = parameter.default_value if given is None else given
        if given is None and parameter.name == "eps":
            given = torch.finfo(torch.float32).eps
        if given is None:
            continue
        call.given.add(position)
        if isinstance(given, int | float | str):
            call.options[parameter.name] = given
        kind = str(parameter.type).removeprefix("Optional[").removesuffix("]")
        if isinstance(given, int | float) and kind in _REAL:
            call.numbers[position] = given
    if node.target in SUMS:
        call.count = _count(node)
    return call
