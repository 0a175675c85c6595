"""--dtype for an exported program, in whose graph `x.float()` and `x.to(y.dtype)` are one op."""

import math
import re
from typing import Any

import torch
from torch.fx import Node

from .. import _C
from .._torch_private import fx
from .._torch_private.nodes import code_of, lines_of, module_of

_WIDE = torch.float32
_NAMES_FP32 = re.compile(r"(dtype\s*=\s*)?(\w+\.)?(float32|torch\.float)\b")
_NAMES_A_CAST = re.compile(r"[^(]*=.*\.(float\(\)|to\([^()]*\))\s*(#.*)?$")
_RETURNS_A_CAST = re.compile(r"return .*\.(float\(\)|to\(torch\.float(32)?\))\s*(#.*)?$")
_LIMITS_OF_FP32 = re.compile(r"finfo\(torch\.float(32)?\)")


def _is_limit(value: object) -> bool:
    return isinstance(value, float) and 1e38 <= abs(value) < math.inf


def _back_or_up(operand: torch.Tensor, narrow: torch.dtype) -> torch.dtype:
    return narrow if operand.dtype == _WIDE else _WIDE


def _unchanged(operand: torch.Tensor) -> torch.dtype:
    return operand.dtype


def _casts(node: Node) -> bool:
    return fx.schema_of(node).name in ("aten::to", "aten::_to_copy")


def _give_operand_back(cast: Node) -> None:
    """In fp32 the cast gave the tensor itself, so in the graph all its later readers read the cast.

    The source gave the cast's result to the first, and to those of the same statement; or, if that
    result got a name, to those of the same module.
    """
    operand: Any = cast.args[0]
    code, module = code_of(cast).strip().partition("\n")[0], module_of(cast)
    if operand.meta["val"].dtype != _WIDE or _RETURNS_A_CAST.match(code):
        return
    is_named = _NAMES_A_CAST.match(code)
    for reader in sorted(cast.users)[1:]:
        inside = module_of(reader).startswith(module)
        if not (inside and (is_named or code in reader.meta.get("stack_trace", ""))):
            reader.replace_input_with(cast, operand)


class Code:
    """Gives the graph's dtypes and limits the values that its source would have given in `dtype`.

    Where the source does not tell, a cast is to `dtype`; with `paired`, it is to fp32 and back.
    """

    guessed = False
    _went_up = False

    def __init__(self, module: torch.nn.Module, dtype: torch.dtype, paired: bool) -> None:
        self._dtype, self._paired = dtype, paired
        self.uncast: list[str] = []  # the lines at which a run needed a cast that the graph lacks
        for part in module.modules():
            if not isinstance(part, torch.fx.GraphModule):
                continue
            for node in list(part.graph.nodes):
                if fx.asserts_dtype(node):
                    part.graph.erase_node(node)
                elif fx.schema_of(node) is not None and dtype != _WIDE:
                    self._convert(node)
            part.recompile()

    def _convert(self, node: Node) -> None:
        if self._went_up and _C.wants_one_dtype(fx.schema_of(node).name):
            self._cast_back(node)
        for key in fx.keys_of(node):
            value = fx.argument(node, key)
            if value is _WIDE:
                with node.graph.inserting_before(node):
                    fx.set_argument(node, key, dtype := self._dtype_of(node))
                goes_up = dtype is _WIDE or getattr(dtype, "target", None) is _back_or_up
                self._went_up |= goes_up and bool(node.all_input_nodes)
                if goes_up and _casts(node):
                    _give_operand_back(node)
            elif _is_limit(value) and not _LIMITS_OF_FP32.search(code_of(node)):
                fx.set_argument(node, key, math.copysign(torch.finfo(self._dtype).max, value))

    def _cast_back(self, node: Node) -> None:
        """One that the source makes only in a narrow dtype, as T5 does, is not in the graph."""
        narrow, place = self._dtype, "".join(lines_of(node)[:1])

        def beside(operand: Any, operands: list[Any]) -> Any:
            dtypes = [getattr(one, "dtype", None) for one in (operand, *operands)]
            if dtypes[0] != _WIDE or narrow not in dtypes:
                return operand
            self.uncast.append(place)
            return operand.to(narrow)

        operands = node.all_input_nodes
        for operand in operands:
            with node.graph.inserting_before(node):
                cast = node.graph.call_function(beside, (operand, operands))
            cast.meta.update(node.meta)
            node.replace_input_with(operand, cast)

    def _dtype_of(self, node: Node) -> torch.dtype | Node:
        if node.target is torch.ops.aten.to.dtype_layout:  # which `x.to(device)` calls
            return node.graph.call_function(_unchanged, (node.args[0],))
        rest, named = _NAMES_FP32.subn("", code_of(node))
        casts = _casts(node)
        if node.meta.get("torch_fn", ("", ""))[1].endswith(".float"):
            return _WIDE
        if named and not (casts and "dtype" in rest):
            return _WIDE
        if not named:
            if len(re.findall(r"\.dtype\b", rest)) >= max(rest.count(".to("), 1):
                return self._dtype
            self.guessed = True
            if not self._paired:
                return self._dtype
        return (
            node.graph.call_function(_back_or_up, (node.args[0], self._dtype)) if casts else _WIDE
        )
