"""Copying and editing the graphs of exported programs."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree

pytree = _pytree
CAST = torch.ops.aten._to_copy.default


def asserts_dtype(node: Node) -> bool:
    return node.target is torch.ops.aten._assert_tensor_metadata.default


def schema_of(node: Node) -> Any:
    """None unless it calls one of the dispatcher's ops."""
    return node.target._schema if isinstance(node.target, torch._ops.OpOverload) else None


def copy_guards(source: Any, target: Any) -> None:
    """An exported program's checks of its inputs' sizes."""
    target._guards_code = source._guards_code


def check_guards(module: torch.nn.Module, inputs: list[Any]) -> None:
    """Raises if the module of an exported program would refuse these flat inputs."""
    if guards := getattr(module, "_guards_fn", None):
        guards(*inputs)


def _wrapped_body(node: Node) -> int | None:
    """The place of the body among the arguments, for a wrapper that means nothing to inference."""
    if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
        return 1
    if node.target is torch.ops.higher_order.wrap_with_autocast and not node.args[2]:
        return 4
    return None


def copy_node(node: Node, into: torch.fx.Graph, copies: dict[Node, Any]) -> Node:
    copy = into.node_copy(node, copies.__getitem__)
    if node.op == "placeholder":  # torch.fx would rename one such as `input`
        copy.name = node.name
    return copy


def flattened(root: torch.fx.GraphModule) -> torch.fx.Graph:
    """The graph with those wrappers inlined, and without its assertions of fp32."""
    graph = torch.fx.Graph()

    def inline(prefix: str, given: Iterator[Any] | None) -> Any:
        copies: dict[Node, Any] = {}
        for node in root.get_submodule(prefix).graph.nodes:  # type: ignore[union-attr]
            args: Any = torch.fx.map_arg(node.args, copies.__getitem__)
            if node.op == "placeholder" and given is not None:
                copies[node] = next(given)
            elif node.op == "output" and given is not None:
                return args[0]
            elif (body := _wrapped_body(node)) is not None:
                copies[node] = inline(args[body].target, iter(args[body + 1 :]))
                graph.erase_node(args[body])
            elif node.target is operator.getitem and not isinstance(args[0], Node):
                copies[node] = args[0][args[1]]
            elif not asserts_dtype(node):
                copies[node] = copy_node(node, graph, copies)
                if node.op == "get_attr" and prefix:
                    copies[node].target = f"{prefix}.{node.target}"
        return None

    inline("", None)
    return graph


def keys_of(node: Node) -> list[int | str]:
    """Where each argument is, or would be: in `args` or in `kwargs`."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return [*range(len(node.args)), *node.kwargs]
    parameters = node.target._schema.arguments
    return [i if i < len(node.args) else parameter.name for i, parameter in enumerate(parameters)]


def argument(node: Node, key: int | str) -> Any:
    return node.args[key] if isinstance(key, int) else node.kwargs.get(key)


def set_argument(node: Node, key: int | str, value: Any) -> None:
    if isinstance(key, int):
        node.update_arg(key, value)
    else:
        node.update_kwarg(key, value)


def retyped(value: Any, dtype: torch.dtype) -> Any:
    """Of the fake tensors in a node's metadata, whose sizes may be symbols."""

    def retype(fake: torch.Tensor) -> torch.Tensor:
        if not fake.is_floating_point():
            return fake
        return fake.new_empty_strided(fake.shape, fake.stride(), dtype=dtype)

    return pytree.tree_map_only(torch.Tensor, retype, value)


def aten_schema(name: str, overload: str) -> torch.FunctionSchema:
    return torch._C._get_schema(f"aten::{name}", overload)
