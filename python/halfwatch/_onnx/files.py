"""Reads an ONNX file into a sorted graph with no local functions, and writes one."""

import dataclasses
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass

import onnx

from .. import _C
from .._base.text import cause_of
from .nodes import give_labels, set_caller, weights_of

_LARGEST_PROTO = 2**31 - 2**27  # bytes of weights, which leaves room for the graph
_CALL = "halfwatch.call."


@dataclasses.dataclass
class File:
    model: ir.Model
    data_files: set[Path]


def parse(path: Path) -> onnx.ModelProto:
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise _C.Error(f"{path}: cannot read it: {error.strerror}") from None
    except DecodeError:
        with path.open("rb") as stream:
            if stream.read(23) == b"version https://git-lfs":
                raise _C.Error(f"{path}: it is a Git LFS pointer; run: git lfs pull") from None
        proto = onnx.ModelProto()
    if not proto.graph.output:
        raise _C.Error(f"{path}: it is truncated, or not an ONNX model")
    return proto


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (one for node in graph.node for one in node.attribute):
        if attribute.HasField("g"):
            yield from _graphs(attribute.g)


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, places = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    array = numpy.zeros(sparse.dims, values.dtype)
    array.flat[places if places.ndim == 1 else numpy.ravel_multi_index(places.T, array.shape)] = (
        values
    )
    return onnx.numpy_helper.from_array(array, sparse.values.name)


def _densify(proto: onnx.ModelProto) -> None:
    """onnx_ir has no sparse tensors."""
    for graph in _graphs(proto.graph):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
        for attribute in (one for node in graph.node for one in node.attribute):
            if attribute.name == "sparse_value":
                dense = _dense(attribute.sparse_tensor)
                attribute.CopyFrom(onnx.helper.make_attribute("value", dense))


def _inline(model: ir.Model) -> None:
    """A function's node is named after its callers. The inliner hands their metadata down."""
    if not model.functions:
        return
    bodies = [model.graph, *model.functions.values()]
    for number, node in enumerate(node for body in bodies for node in body.all_nodes()):
        node.metadata_props[f"{_CALL}{number}"] = node.name or ""
    InlinePass()(model)
    for node in model.graph.all_nodes():
        keys = [key for key in node.metadata_props if key.startswith(_CALL)]
        names = [node.metadata_props.pop(key) for key in keys]
        node.name = "/".join(filter(None, names)) if names[-1] else ""
        set_caller(node, names[0])


class _Weights:
    """Takes tensors out of the protobuf, so that it can be freed, and maps those beside it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.mapped: dict[Path, mmap.mmap] = {}

    def detached(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        about = {key: getattr(tensor, key) for key in ("name", "doc_string", "metadata_props")}
        if not isinstance(tensor, ir.ExternalTensor):
            return ir.Tensor(tensor.numpy(), tensor.dtype, **about)
        data = self._bytes_of(tensor)
        if tensor.dtype.bitwidth < 8:
            return ir.PackedTensor(data, tensor.dtype, shape=tensor.shape, **about)
        array = data.view(tensor.dtype.numpy()).reshape(tuple(tensor.shape))
        return ir.Tensor(array, tensor.dtype, **about)

    def _bytes_of(self, tensor: ir.ExternalTensor) -> Any:
        file = (self._path.parent / tensor.location).resolve()
        # A download cache links both files into a folder of its own.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        if not any(map(file.is_relative_to, folders)):
            raise _C.Error(
                f"the data of {tensor.name!r} is in {tensor.location}, outside the model's folder"
            )
        if not file.is_file():
            raise _C.Error(f"its weights are in {tensor.location}, which is not beside it")
        start = tensor.offset or 0
        if start < 0 or start + tensor.nbytes > file.stat().st_size:
            raise _C.Error(f"{tensor.location} is too short for {tensor.name!r}; copy it again")
        if tensor.nbytes == 0:
            return numpy.empty(0, numpy.uint8)
        if file not in self.mapped:
            with file.open("rb") as stream:
                self.mapped[file] = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
        return numpy.frombuffer(self.mapped[file], numpy.uint8, tensor.nbytes, start)


def _check_whole(model: ir.Model) -> None:
    opset, newest = model.opset_imports.get("", 0), onnx.defs.onnx_opset_version()
    if opset > newest:
        raise _C.Error(
            f"it has opset {opset}, and this onnx knows {newest}: pip install --upgrade onnx"
        )
    for graph in model.graphs():
        for value in (*(x for node in graph for x in node.inputs), *graph.outputs):
            if value and not (value.producer() or value.is_graph_input() or value.is_initializer()):
                raise _C.Error(f"nothing in its graph gives the value {value.name!r}")


def graph_of(proto: onnx.ModelProto) -> ir.Model:
    """With its weights where they are."""
    model = ir.serde.deserialize_model(proto)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    _inline(model)
    _check_whole(model)
    model.graph.sort()  # which converters do not
    give_labels(model)
    return model


def _detach(model: ir.Model, path: Path) -> File:
    weights = _Weights(path)
    for value in weights_of(model):
        value.const_value = weights.detached(value.const_value)
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, weights.detached(attribute.value))
    return File(model, set(weights.mapped))


def read(path: Path) -> File:
    proto = parse(path)
    try:
        _densify(proto)
        return _detach(graph_of(proto), path)
    except OSError as error:
        raise _C.Error(f"{path}: cannot read {error.filename}: {error.strerror}") from None
    except _C.Error as error:
        raise _C.Error(f"{path}: {error}") from None
    except Exception as error:
        cause = cause_of(error.__cause__ or error)
        raise _C.Error(f"{path}: it is not a valid ONNX model: {cause}") from None


def check_target(file: File, target: Path) -> None:
    if (data := target.with_name(f"{target.name}.data")).resolve() in file.data_files:
        raise _C.Error(
            f"{target}: its weights would overwrite {data.name}, which the original reads"
        )


def write(file: File, path: Path, target: Path) -> None:
    """For `target`, to which it will be moved. Its weights are beside it if they were before, or
    if protobuf cannot hold them.
    """
    size = sum(value.const_value.nbytes for value in weights_of(file.model))
    data = f"{target.name}.data" if file.data_files or size > _LARGEST_PROTO else None
    check_target(file, target)
    ir.save(file.model, os.fspath(path), format="protobuf", external_data=data)
