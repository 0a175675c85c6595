"""Loads an exported program, and binds its inputs."""

import collections
import importlib
import logging
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.export.graph_signature import InputKind

from .. import _C
from .._base.text import cause_of
from .._torch_private.fx import pytree


def _register_types(path: Path, program: bytes) -> None:
    """Imports the modules of the classes that the program takes and returns, which torch needs."""
    # Their layouts are JSON within the JSON, hence the escaped quotes.
    named = {name.decode() for name in re.findall(rb'\\"type\\": ?\\"([\w.]+)\\"', program)}
    for name in sorted(named):
        module, why = name, "importing its module does not register it"
        while name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE and "." in module:
            module = module.rpartition(".")[0]  # the class may be nested in another
            try:
                importlib.import_module(module)
            except Exception as error:
                why = f"importing {module} fails ({cause_of(error)})"
        if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            raise _C.Error(
                f"{path}: its type {name} is not registered with torch's pytree, and {why}; "
                "install its package, or watch a script that registers it and runs the program"
            )


def load(path: Path) -> torch.export.ExportedProgram:
    if not zipfile.is_zipfile(path):
        raise _C.Error(f"{path}: it is truncated, or not from torch.export.save")
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        programs = [name for name in names if re.search(r"(^|/)models/[^/]+\.json$", name)]
        try:
            for name in programs:
                _register_types(path, archive.read(name))
        except zipfile.BadZipFile:
            raise _C.Error(f"{path}: it is damaged; copy it again") from None
    if not any("models/" in name or "exported_program" in name for name in names):
        if any("aotinductor" in name for name in names):
            raise _C.Error(
                f"{path}: it is a compiled AOTInductor package, not a program from "
                f"torch.export.save; to watch it, use: halfwatch run {path}"
            )
        raise _C.Error(f"{path}: it holds no exported program; save one with torch.export.save")
    causes: list[BaseException] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        """torch logs what went wrong, and then raises an error that only points to the log."""
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return False

    logging.getLogger("torch.export").addFilter(keep_cause)
    try:
        return torch.export.load(path)
    except Exception as error:
        raise _C.Error(
            f"{path}: this torch cannot load it ({cause_of([*causes, error][0])}); export it "
            "again, or watch a script that imports what it needs and runs it"
        ) from None


def _read(file: str) -> Any:
    if re.fullmatch(r"\d+([x,]\d+)*(:.*)?", file) and not Path(file).exists():
        raise _C.Error(
            f"{file}: a .pt2 program takes its inputs from files, not shapes; "
            "give none to run it on its example inputs"
        )
    return read_tensors(file)


def read_tensors(file: str) -> Any:
    if (arrays := _C.read_arrays(file)) is not None:
        return arrays
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except OSError as error:
        raise _C.Error(f"{file}: cannot read it: {error.strerror}") from None
    except Exception as error:
        if held := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
            raise _C.Error(
                f"{file}: it holds a {held[1]}; save tensors in plain tuples, lists and dicts"
            ) from None
        raise _C.Error(f"{file}: it is truncated, or not tensors from torch.save") from None


def _leaves(value: Any, spec: pytree.TreeSpec) -> list[Any] | None:
    """The graph's inputs that are in `value`, or None if it is not laid out as `spec` says."""
    if spec.type in (dict, collections.OrderedDict):
        if not isinstance(value, Mapping) or set(value) != set(spec.context):
            return None
        value = [value[key] for key in spec.context]
    elif spec.type not in (tuple, list):
        leaves = pytree.tree_leaves(value)
        fits = len(leaves) == spec.num_leaves and pytree.tree_is_leaf(value) == spec.is_leaf()
        return leaves if fits else None
    if not isinstance(value, tuple | list) or len(value) != spec.num_children:
        return None
    leaves = []
    for index, part in enumerate(value):
        if (found := _leaves(part, spec.child(index))) is None:
            return None
        leaves += found
    return leaves


class _Binding:
    """Fills the arguments of one call. What returns false has changed nothing."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self._graph = program.graph
        self._kinds = [spec.kind for spec in program.graph_signature.input_specs]
        positional, keywords = (program.call_spec.in_spec.child(index) for index in (0, 1))
        count = positional.num_children
        signature = program.module_call_graph[0].signature
        known = (signature and signature.forward_arg_names) or [f"arg{i}" for i in range(count)]
        self._specs = {name: positional.child(index) for index, name in enumerate(known[:count])}
        self._specs |= {name: keywords.child(index) for index, name in enumerate(keywords.context)}
        self._bound: dict[str, list[Any]] = {}

    def is_whole(self) -> bool:
        return len(self._bound) == len(self._specs)

    def by_name(self, values: Mapping[Any, Any]) -> bool:
        found = {
            name: leaves
            for name, value in values.items()
            if name in self._specs and name not in self._bound
            if (leaves := _leaves(value, self._specs[name])) is not None
        }
        fits = 0 < len(found) == len(values)
        self._bound.update(found if fits else {})
        return fits

    def in_order(self, values: tuple[Any, ...]) -> bool:
        free = [name for name in self._specs if name not in self._bound]
        return len(values) <= len(free) and self.by_name(dict(zip(free, values, strict=False)))

    def add(self, value: Any) -> bool:
        """A dict holds arguments by name if it can, and a tuple several."""
        named = isinstance(value, Mapping)
        return (
            (named and self.by_name(value))
            or self.in_order((value,))
            or (isinstance(value, tuple) and self.in_order(value))
            or (named and len(value) == 1 and self.in_order((*value.values(),)))
        )

    def refuse(self, advice: str = "; add each in order as a file from torch.save") -> NoReturn:
        wanted = ", ".join(
            name if spec.is_leaf() else f"{name}: {spec.unflatten([...] * spec.num_leaves)}"
            for name, spec in self._specs.items()
        )
        raise _C.Error(
            f"the program takes ({wanted.replace('Ellipsis', '...')}), not the inputs given{advice}"
        )

    def inputs(self) -> list[Any]:
        """The graph's inputs, less its weights."""
        leaves = [leaf for name in self._specs for leaf in self._bound[name]]
        nodes = zip(self._graph.find_nodes(op="placeholder"), self._kinds, strict=True)
        _check_shapes([node for node, kind in nodes if kind == InputKind.USER_INPUT], leaves)
        return leaves


def flat_inputs(
    program: torch.export.ExportedProgram, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> list[Any]:
    binding = _Binding(program)
    fits = (not args or binding.in_order(args)) and (not kwargs or binding.by_name(kwargs))
    if not fits or not binding.is_whole():
        binding.refuse("")
    return binding.inputs()


def read_calls(program: torch.export.ExportedProgram, files: list[str]) -> list[list[Any]]:
    """The graph's inputs for one call after another; with no files, for the program's example."""
    binding = _Binding(program)
    if not files and not binding.is_whole():
        if program.example_inputs is None:
            raise _C.Error("the program has no example inputs: give files from torch.save after it")
        return [flat_inputs(program, *program.example_inputs)]
    calls = []
    for index, file in enumerate(files):
        if not binding.add(_read(file)):
            binding.refuse()
        if binding.is_whole() and index + 1 < len(files):
            calls.append(binding.inputs())
            binding = _Binding(program)
    if not binding.is_whole():
        binding.refuse()
    return [*calls, binding.inputs()]


def read_call(program: torch.export.ExportedProgram, files: list[str]) -> list[Any]:
    inputs, *further = read_calls(program, files)
    if further:
        _Binding(program).refuse()
    return inputs


def _check_shapes(placeholders: list[torch.fx.Node], inputs: list[Any]) -> None:
    for node, given in zip(placeholders, inputs, strict=True):
        example = node.meta.get("val")
        if not isinstance(example, torch.Tensor):
            continue
        if not isinstance(given, torch.Tensor):
            raise _C.Error(f"input {node.name} must be a tensor, not {type(given).__name__}")
        sizes = [size if isinstance(size, int) else "N" for size in example.shape]
        if len(sizes) != given.dim() or any(
            size not in ("N", other) for size, other in zip(sizes, given.shape, strict=True)
        ):
            raise _C.Error(
                f"input {node.name} has shape {list(given.shape)}, and the program was exported "
                f"for [{', '.join(map(str, sizes))}]; give that, or export it with dynamic_shapes"
            )
