"""The table of kernels, and what they share.

A kernel takes a node's inputs by position and its attributes by keyword, under ONNX's names. It may
also ask for `opset`, and for `outputs`, which is how many the node has.
"""

import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import onnx_ir as ir
import torch

from .. import tensors
from ..nodes import op_of

Function = TypeVar("Function", bound=Callable[..., Any])
VIEW = "view"

# What torch computes with. Other dtypes it can at most store.
_COMMON = {
    tensors.ONNX_DTYPES[getattr(torch, name)]
    for name in "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
}


class Unmapped(Exception):
    """The kernel is not for such a node, which then runs as if there were none."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    function: Callable[..., Any]
    like: str
    """The ATen overload whose rules apply to it in a repair, or VIEW."""
    numbers: bool
    """It takes a constant with no dimensions as a number, as the source did."""
    any_dtype: bool

    @functools.cached_property
    def keywords(self) -> dict[str, Any]:
        """With their defaults."""
        parameters = inspect.signature(self.function).parameters.values()
        return {one.name: one.default for one in parameters if one.kind == one.KEYWORD_ONLY}


@dataclasses.dataclass
class Subgraph:
    graph: ir.Graph
    run: Callable[[Sequence[Any]], list[Any]]


KERNELS: dict[str, Kernel] = {}
# While a repair listens: the values inside the running node that have its dtype.
inside: contextvars.ContextVar[list[torch.Tensor] | None] = contextvars.ContextVar(
    "inside", default=None
)


def op(
    names: str, like: str = "", numbers: bool = False, any_dtype: bool = False
) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        KERNELS.update(dict.fromkeys(names.split(), Kernel(function, like, numbers, any_dtype)))
        return function

    return add


def require(condition: object) -> None:
    if not condition:
        raise Unmapped


def inner(value: torch.Tensor) -> torch.Tensor:
    if (listed := inside.get()) is not None and value.is_floating_point():
        listed.append(value)
    return value


def ints(given: torch.Tensor | Sequence[int] | None) -> list[int]:
    """From an input, or from the attribute that an older opset has in its place."""
    return given.reshape(-1).tolist() if isinstance(given, torch.Tensor) else list(given or ())


def _attribute(attribute: ir.Attr) -> Any:
    is_tensor = attribute.type == ir.AttributeType.TENSOR
    return tensors.read(attribute.value) if is_tensor else attribute.value


def _with_numbers(function: Callable[..., Any], numbers: dict[int, float]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        return function(*(numbers.get(position, arg) for position, arg in enumerate(args)))

    return call


def kernel_for(
    node: ir.Node,
    opset: int,
    types: Mapping[ir.Value, ir.TypeProtocol | None],
    constants: Mapping[ir.Value, Any],
) -> Callable[..., Any] | None:
    kernel = KERNELS.get(op_of(node))
    if kernel is None or not kernel.keywords.keys() >= set(node.attributes):
        return None
    dtypes = {kind.dtype for x in (*node.inputs, *node.outputs) if (kind := types.get(x))}
    if not (kernel.any_dtype or dtypes <= _COMMON):
        return None
    given = {name: _attribute(attribute) for name, attribute in node.attributes.items()}
    wanted = max((i + 1 for i, value in enumerate(node.outputs) if value.name), default=1)
    given |= {k: v for k, v in (("opset", opset), ("outputs", wanted)) if k in kernel.keywords}
    function = functools.partial(kernel.function, **given) if given else kernel.function
    if not kernel.numbers:
        return function
    held = {i: constants.get(x) for i, x in enumerate(node.inputs) if x and not x.is_graph_input()}
    scalars = {i: x for i, x in held.items() if x is not None and not x.ndim}
    numbers = {i: x.item() for i, x in scalars.items() if x.is_floating_point()}
    # One operand must remain to give the dtype. Where's first is its condition.
    operands = len(node.inputs) - (node.op_type == "Where")
    return _with_numbers(function, numbers) if 0 < len(numbers) < operands else function
