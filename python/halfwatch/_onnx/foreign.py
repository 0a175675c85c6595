"""A node with no kernel here runs alone in ONNX Runtime, or failing that in onnx.reference."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy
import onnx_ir as ir
import torch

import onnx

from .. import _C
from .._base.text import cause_of
from . import runtime, tensors
from .nodes import op_of, operands_of
from .types import Types, schema_of, tensor_dtype

_IMPRECISE = {"DFT", "AveragePool"}  # in ONNX Runtime, by the measure of ONNX's own tests
_nodes: "weakref.WeakValueDictionary[int, Foreign]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _run(number: int, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    return _nodes[number].evaluate(operands)


# As an op of its own, a watch follows a value through it.
_library = torch.library.Library("halfwatch_onnx", "DEF")
_library.define("runtime(int node, Tensor[] operands) -> Tensor[]")
_library.impl("runtime", _run, "CPU")


def type_of(value: Any, declared: ir.TypeProtocol | None) -> onnx.TypeProto:
    """With the rank of a tensor, which is all of its shape that a function's body depends on."""
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return onnx.helper.make_tensor_type_proto(tensors.dtype_of(value), [None] * value.ndim)
    return onnx.TypeProto() if declared is None else ir.serde.serialize_type(declared)


def key_of(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple((getattr(one, "dtype", None), getattr(one, "ndim", None)) for one in values)


def _reference(model: onnx.ModelProto) -> runtime.Evaluate:
    import onnx.reference

    evaluator = onnx.reference.ReferenceEvaluator(model)

    def evaluate(feeds: dict[str, Any]) -> list[Any]:
        with numpy.errstate(all="ignore"):
            return list(evaluator.run(None, feeds))

    return evaluate


class Foreign:
    def __init__(self, node: ir.Node, types: Types, opsets: dict[str, int]) -> None:
        self._node, self._types, self._opsets = node, types, opsets
        self._chosen: dict[tuple[Any, ...], runtime.Evaluate] = {}
        self._inputs = [value for value in node.inputs if value is not None]
        self._number = next(_numbers)
        _nodes[self._number] = self

    def exists(self) -> bool:
        """Whether either of them has the op. It may still lack these dtypes."""
        node = self._node
        if any(value.graph is node.graph for value in set(operands_of(node)) - set(node.inputs)):
            return False  # its subgraph reads values that it is not given
        if runtime.has_kernel(node.domain, node.op_type):
            return True
        try:
            _reference(self._model([None] * len(self._inputs)))
        except Exception:
            return False
        return True

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        pairs = zip(self._node.inputs, args, strict=True)
        operands = [arg for value, arg in pairs if value is not None]
        outputs = [value for value in self._node.outputs if value.name]
        returns_tensors = all(
            tensor_dtype(self._types.get(value)) in tensors.TORCH_DTYPES for value in outputs
        )
        if operands and all(map(torch.is_tensor, operands)) and returns_tensors:
            made = torch.ops.halfwatch_onnx.runtime(self._number, operands)
        else:  # the copy shows the result to a watch
            made = [x.clone() if torch.is_tensor(x) else x for x in self.evaluate(operands)]
        if any(one.dtype in tensors.NARROW for one in made if torch.is_tensor(one)):
            _C.declare_warning(
                f"{op_of(self._node)} has no kernel in halfwatch and ran in ONNX Runtime, so its "
                "results are checked, but not its insides"
            )
        results = dict(zip(outputs, made, strict=True))
        return tuple(results.get(value) for value in self._node.outputs)

    def _model(self, operands: Sequence[Any]) -> onnx.ModelProto:
        node = ir.serde.serialize_node(self._node)
        inputs = {
            value.name: onnx.helper.make_value_info(value.name, type_of(x, self._types.get(value)))
            for value, x in zip(self._inputs, operands, strict=True)
        }
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        graph = onnx.helper.make_graph([node], "node", list(inputs.values()), outputs)
        # The op is the same in the opset that last changed it, and more runtimes know that one.
        opsets = {"": 1, node.domain: 1, **self._opsets}
        if (schema := schema_of(node.domain, node.op_type, opsets[node.domain])) is not None:
            opsets = {"": 7, node.domain: schema.since_version}
        else:
            opsets[""] = min(opsets[""], 21)
        imports = [onnx.helper.make_opsetid(*pair) for pair in opsets.items()]
        return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10)

    def _has_its_dtypes(self, results: list[Any]) -> bool:
        """ONNX Runtime gives some that NumPy lacks as bytes."""
        kinds = (self._types.get(value) for value in self._node.outputs if value.name)
        return all(
            not isinstance(kind, ir.TensorType) or tensors.dtype_of(result) == kind.dtype
            for kind, result in zip(kinds, results, strict=True)
        )

    def evaluate(self, operands: Sequence[Any]) -> list[Any]:
        names = (value.name for value in self._inputs)
        feeds = dict(zip(names, map(tensors.to_numpy, operands), strict=True))
        if chosen := self._chosen.get(key := key_of(operands)):
            return [tensors.from_numpy(one) for one in chosen(feeds)]
        model, causes = self._model(operands), []
        starts = [runtime.session, _reference]
        for start in starts[::-1] if op_of(self._node) in _IMPRECISE else starts:
            try:
                results = (chosen := start(model))(feeds)
            except Exception as error:
                causes.append(cause_of(error))
                continue
            if self._has_its_dtypes(results):
                self._chosen[key] = chosen
                return [tensors.from_numpy(one) for one in results]
            causes.append("a result has another dtype")
        raise RuntimeError(causes[0])
