"""Puts probes around the kernels that Inductor generates. No other file touches its internals.

Probes go into the wrapper that calls the kernels, once fusion is decided. In the graph they would
force values to be stored that a kernel keeps in fp32, and show faults that the model does not have.
"""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import sympy
import torch
from torch._inductor import config, ir, output_code
from torch._inductor import scheduler as scheduling
from torch._inductor.codegen import cpp_utils
from torch._inductor.codegen import wrapper as wrapping
from torch._inductor.exc import InductorError
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from ... import _C
from ..nodes import lines_of, module_of
from ..patch import Patch
from ..patches import cannot_attach
from . import probe_code
from .description import Description, Json, Place, name_for, number
from .formula import Formula, Term, TooLongError

METADATA_KEY = "halfwatch_probes"


class _Local(threading.local):
    """Inductor is patched for all threads, and stays as it was for those that compile otherwise."""

    compilation: "_Compilation | None" = None
    tracer: "_Tracer | None" = None


_local = _Local()


def _latest(origins: Any) -> torch.fx.Node | None:
    calls = [node for node in origins if node.op == "call_function"]
    # In a subgraph, what leads up to its call is an origin of everything.
    own = [node for node in calls if node.graph is V.graph.module.graph]
    return max(own or calls, key=lambda node: node._sort_key, default=None)


def _place_of(node: Any) -> Place:
    origin = _latest(getattr(node, "data", node).origins) or _latest(node.origins)
    return Place.of(origin) if origin else Place("aten::copy", "", ())


def _real_name(name: str) -> str:
    """The wrapper's variable for a buffer, which may stand for a write into another."""
    real: str = V.graph.scheduler.mutation_real_name.get(name, name)
    return real


def _kind(value: object) -> str:
    return type(value).__name__


# Fused kernels

_SYNONYMS = {
    "truediv": "div",
    "int_truediv": "div",
    "div_rn": "div",
    "mul_rn": "mul",
    "dot": "mul",
    "fmaximum": "maximum",
    "mod": "fmod",
    "and_": "bitwise_and",
    "or_": "bitwise_or",
    "xor": "bitwise_xor",
    "rshift": "bitwise_right_shift",
    "trunc_to_int": "trunc",
    "floor_to_int": "floor",
    "ceil_to_int": "ceil",
    "round_to_int": "round",
}


def _strides(buffer: Any) -> list[sympy.Expr] | None:
    """Of a buffer that has each of its elements stored once, and else None."""
    data, layout = buffer.data, buffer.get_layout()
    if isinstance(layout, ir.MutationLayoutSHOULDREMOVE):
        count = V.graph.sizevars.simplify(sympy.prod(data.ranges) - layout.storage_size())
        if isinstance(data, ir.Scatter) or count != 0:
            return None
    symbols = [sympy.Symbol(f"i{dim}", integer=True) for dim in range(len(data.ranges))]
    index = sympy.expand(layout.as_fixed().make_indexer()(symbols))
    strides = [index.coeff(symbol) for symbol in symbols]
    rest = sympy.expand(index - sum(a * b for a, b in zip(symbols, strides, strict=True)))
    return strides if rest == 0 else None


class _Tracer:
    """Takes the place of a back end while a buffer's loop body runs, and records its formula."""

    def __init__(self, description: Description, inlined: dict[str, Any]) -> None:
        self.formula = Formula(description)
        self._inlined = inlined
        self._traced: dict[tuple[str, sympy.Expr], Term] = {}
        self._reducing: tuple[Term, Term] | None = None  # the key and the step

    def trace(self, buffer: Any) -> tuple[Term, Json | None]:
        """Returns the stored value, and where it goes if the buffer is not written in order."""
        formula, sizes = self.formula, buffer.data.ranges
        element = formula.add("element", placed=False)
        strides = None if isinstance(buffer.data, ir.Scan | ir.Sort) else _strides(buffer)
        _local.tracer = self
        try:
            with V.set_ops_handler(cast(Any, self)):
                if strides is not None:
                    offset = formula.symbol_for(element, buffer.get_layout().storage_size())
                    return self._value_at(buffer, strides, offset), None
                point = formula.symbol_for(element, sympy.prod(sizes))
                offset, value, mode = self._run(buffer, self._unravel(point, sizes), element)
        finally:
            _local.tracer = None
        if isinstance(buffer.data, ir.Scan | ir.Sort):
            return value, None
        return value, {
            "count": formula.index(sympy.prod(sizes)).number,
            "offset": formula.index(self._simple(offset)).number,
            "accumulates": mode == "atomic_add",
        }

    @contextlib.contextmanager
    def at(self, place: Place) -> Iterator[None]:
        outer, self.formula.place = self.formula.place, place
        yield
        self.formula.place = outer

    def _simple(self, index: Any) -> sympy.Expr:
        index = sympy.sympify(index)
        ranges = {k: v for k, v in self.formula.ranges.items() if k in index.free_symbols}
        return V.graph.sizevars.simplify_with_ranges(index, ranges)

    def _coordinates(
        self, offset: sympy.Expr, sizes: Sequence[Any], strides: Sequence[Any]
    ) -> list[sympy.Expr]:
        found, outer = [sympy.S.Zero] * len(sizes), None
        for dim in reversed(ir.get_fill_order(strides, V.graph.sizevars.shape_env)):
            if sizes[dim] == 1 or strides[dim] == 0:
                continue
            if outer is None:
                found[dim] = FloorDiv(offset, strides[dim])
            else:
                if sympy.expand(outer - strides[dim] * sizes[dim]) != 0:  # rows are padded
                    offset = ModularIndexing(offset, 1, outer)
                found[dim] = ModularIndexing(offset, strides[dim], sizes[dim])
            outer = strides[dim]
        return found

    def _unravel(self, point: sympy.Expr, sizes: Sequence[Any]) -> list[sympy.Expr]:
        return self._coordinates(point, sizes, ir.FlexibleLayout.contiguous_strides(sizes))

    def _value_at(self, buffer: Any, strides: Sequence[Any], offset: sympy.Expr) -> Term:
        key = None
        if buffer.data.get_reduction_type():
            key = self.formula.index(offset)
            offset = self.formula.symbol_for(key, buffer.get_layout().storage_size())
        return self._run(buffer, self._coordinates(offset, buffer.data.ranges, strides), key)[1]

    def _run(self, buffer: Any, index: list[sympy.Expr], key: Term | None) -> tuple[Any, Term, Any]:
        arguments, outer = [index], self._reducing
        if key is not None and buffer.data.get_reduction_type():
            sizes = buffer.data.get_reduction_size()
            step = self.formula.step(sympy.prod(sizes))
            arguments.append(self._unravel(self.formula.symbol_for(step, sympy.prod(sizes)), sizes))
            self._reducing = key, step
        with self.at(_place_of(buffer)):
            buffer.get_store_function()(*arguments)
        self._reducing = outer
        return self._stored

    def _term(self, value: Any) -> Term:
        value = getattr(value, "value", value)
        return value if isinstance(value, Term) else self.formula.index(value)

    # What a loop body calls.

    def store(self, name: str, index: sympy.Expr, value: Any, mode: Any = None) -> None:
        self._stored = index, self._term(value), mode

    store_reduction = store

    def load(self, name: str, index: sympy.Expr) -> Term:
        index = self._simple(index)
        if name not in self._inlined:
            return self.formula.load(_real_name(name), index)
        if (name, index) not in self._traced:
            # A write into a buffer reads what it held before.
            buffer = self._inlined.pop(name)
            plain = isinstance(buffer, ir.ComputedBuffer)
            if plain and isinstance(buffer.data, ir.Scan | ir.Sort):
                point = self._unravel(index, buffer.data.ranges)
                term = self._run(buffer, point, self.formula.index(index))[1]
            elif plain and (strides := _strides(buffer)) is not None:
                term = self._value_at(buffer, strides, index)
            else:
                reads = [dep.name for dep in buffer.get_reads()]
                term = self.formula.unknown([self.load(read, sympy.S.Zero) for read in reads])
            self._inlined[name], self._traced[name, index] = buffer, term
        return self._traced[name, index]

    def constant(self, value: Any, dtype: torch.dtype) -> Term:
        return self.formula.constant(value) if isinstance(value, int | float) else self._term(value)

    def index_expr(self, expression: sympy.Expr, dtype: torch.dtype) -> Term:
        return self.formula.index(self._simple(expression))

    value_expr = index_expr

    def indirect_indexing(
        self, value: Any, size: sympy.Expr, check: bool = True, wrap_neg: bool = True
    ) -> sympy.Symbol:
        term = self._term(value)
        if wrap_neg:
            term = self.formula.add("remainder", term, self.formula.index(size), placed=False)
        return self.formula.symbol_for(term, size)

    def to_dtype(self, value: Any, dtype: torch.dtype, *_: Any, **__: Any) -> Term:
        term = self._term(value)
        if dtype == torch.bool:
            return self.formula.add("ne", term, self.formula.constant(0))
        if not dtype.is_floating_point:
            return self.formula.add("trunc", term)
        return self.formula.add("cast", term) if dtype.itemsize < 4 else term

    def masked(self, mask: Any, body: Callable[[], Any], other: Any) -> Term:
        return self.formula.add("where", self._term(mask), self._term(body()), self._term(other))

    def reduction(self, dtype: Any, source: Any, kind: str, value: Any) -> Term | tuple[Term, ...]:
        assert self._reducing is not None
        terms = tuple(map(self._term, value)) if isinstance(value, tuple) else self._term(value)
        return self.formula.reduction(kind, terms, *self._reducing)

    def scan(self, dtypes: Any, combine: Any, values: Sequence[Any]) -> tuple[Term, ...]:
        terms = [self._term(value) for value in values]
        rest = (self.formula.unknown(terms) for _ in terms[1:])
        return (self.formula.add("reorder", terms[0]), *rest)

    def sort(self, dtypes: Any, values: Sequence[Any], *_: Any, **__: Any) -> tuple[Term, ...]:
        return self.scan(dtypes, None, values)

    def frexp(self, value: Any) -> tuple[Term, ...]:
        return (self.formula.unknown([self._term(value)]),) * 2

    def __getattr__(self, name: str) -> Callable[..., Term]:
        if name.startswith("_"):
            raise AttributeError(name)
        add, constant = self.formula.add, self.formula.constant
        composed: dict[str, Callable[..., Term]] = {
            "identity": lambda x: x,
            "where": functools.partial(add, "where"),
            "square": lambda x: add("mul", x, x),
            "relu": lambda x: add("maximum", x, constant(0)),
            "reciprocal": lambda x: add("div", constant(1), x),
            "fma": lambda x, y, z: add("add", add("mul", x, y), z),
        }

        def call(*args: Any, **_: Any) -> Term:
            plain = [getattr(arg, "value", arg) for arg in args]
            terms = [self._term(arg) for arg in plain if isinstance(arg, Term | int | float)]
            if name in composed:
                return composed[name](*terms)
            function = _SYNONYMS.get(name, name)
            if _C.formula_arity(function) == len(terms):
                return add(function, *terms)
            return self.formula.unknown(terms)

        return call


def _placing_loader(original: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor inlines an op into its readers as a closure, which does not know its own op."""

    def make_loader(pointwise: Any) -> Any:
        loader = original(pointwise)
        origin = _local.compilation and _latest(pointwise.origins)
        if not origin:
            return loader

        def load(index: Any) -> Any:
            if _local.tracer is None:
                return loader(index)
            with _local.tracer.at(Place.of(origin)):
                return loader(index)

        return load

    return make_loader


def _describe_stored(buffer: Any, inlined: dict[str, Any], description: Description) -> Json:
    target = description.before(_real_name(buffer.get_name()))
    tracer = _Tracer(description, dict(inlined))
    result, scatter = tracer.trace(buffer)
    formula = tracer.formula
    places = formula.places_behind(result) or [_place_of(buffer)]
    if scatter is not None:
        places.append(_place_of(buffer))
    return {
        "name": name_for(places),
        "place": description.places(places[-1]),
        "reads": formula.reads() + ([target] if scatter else []),
        "writes": [target],
        "formula": formula.to_json(result) | ({"scatter": scatter} if scatter else {}),
    }


def _reads(node: Any) -> list[str]:
    """The tensors that are there before the node, and whose elements it may read."""
    names = (_real_name(dep.name) for dep in node.read_writes.reads if _kind(dep) != "WeakDep")
    own = {name for name in node.get_buffer_names() if _real_name(name) == name}
    return [name for name in dict.fromkeys(names) if name not in own and _is_tensor(name)]


def _is_tensor(name: str) -> bool:
    buffer: Any = V.graph.try_get_buffer(name)
    stored = buffer is not None and name not in V.graph.removed_buffers
    return stored and buffer.has_tensor_output()


def _describe_unknown(buffer: Any, node: Any, ready: bool, description: Description) -> Json:
    """For a tensor that a kernel writes in a way that has no formula."""
    name, place = _real_name(buffer.get_name()), _place_of(buffer)
    op = {
        "name": place.op,
        "place": description.places(place),
        "reads": [description.before(read) for read in _reads(node)],
    }
    if ready:
        return op | {"writes": [description.before(name)]}
    return op | {"results": [description.after(name)]}


def _describe_fused(node: Any, allocated: set[str], description: Description) -> None:
    inlined: dict[str, Any] = {}
    mutations: list[Json] = []
    for buffer in (output.node for part in node.get_nodes() for output in part.get_outputs()):
        name = buffer.get_name()
        mutates = _real_name(name) != name
        ready = mutates or name in allocated
        if name not in V.graph.removed_buffers and _is_tensor(_real_name(name)):
            op = None
            if ready and isinstance(buffer, ir.ComputedBuffer):
                with contextlib.suppress(TooLongError):
                    op = _describe_stored(buffer, inlined, description)
            op = op or _describe_unknown(buffer, node, ready, description)
            (mutations if mutates else description.ops).append(op)
        if mutates:
            inlined |= dict.fromkeys(buffer.get_mutation_names(), buffer)
        if mutates or not ready or name in V.graph.removed_buffers:
            inlined[name] = buffer
    # Whatever reads a buffer's old values is judged before the write.
    description.ops += reversed(mutations)


# Calls of a library

_THROUGH_DISPATCHER = ("ScatterFallback", "IndexPutFallback", "InplaceCopyFallback", "DeviceCopy")
_WITH_SUBGRAPHS = ("Conditional", "Switch", "WhileLoop", "InvokeSubgraph", "SubgraphBuffer")


class _UnboundError(Exception):
    pass


def _argument(value: Any, description: Description) -> Any:
    if isinstance(value, ir.MutableBox):
        return _argument(value.data, description)
    if isinstance(value, ir.ShapeAsConstantBuffer):
        return _argument(value.expr, description)
    if isinstance(value, torch.SymInt):
        return _argument(value.node.expr, description)
    if value is None or isinstance(value, ir.NoneAsConstantBuffer):
        return None
    if isinstance(value, ir.ReinterpretView | ir.Buffer):
        name = _real_name(value.get_name())
        tensor = {"tensor": description.before(name)}
        if isinstance(value, ir.Buffer):
            return tensor
        if value.layout.dtype != V.graph.get_dtype(name):
            raise _UnboundError
        view = [*value.layout.size, *value.layout.stride, value.layout.offset]
        return tensor | {"view": _argument(view, description)}
    if isinstance(value, sympy.Expr):
        value = V.graph.sizevars.simplify(value)
        if not value.is_number:
            return {"size": description.sizes(value)}
        value = int(value) if value.is_integer else float(value)
    if isinstance(value, list | tuple):
        return [_argument(item, description) for item in value]
    if isinstance(value, float):
        return {"number": number(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return _C.enum_value(value)
    if isinstance(value, int | str):
        return value
    raise _UnboundError


def _call_of(kernel: Any, description: Description) -> Json:
    op = kernel.op_overload
    if not isinstance(op, torch._ops.OpOverload):
        raise _UnboundError
    args, kwargs = [*kernel.inputs, *kernel.constant_args], dict(kernel.kwargs)
    if isinstance(kernel, ir.FallbackKernel):
        args, named = kernel.unflatten_args(kernel.inputs, kernel.constant_args)
        kwargs |= named
    parameters = op._schema.arguments
    if isinstance(kernel, ir.ExternKernelOut):
        kwargs |= {one.name: kernel.output_view or kernel for one in parameters if one.is_out}
    given = kwargs | dict(zip((one.name for one in parameters), args, strict=False))
    return {
        "op": op._schema.name,
        "overload": op._schema.overload_name,
        "arguments": {name: _argument(value, description) for name, value in given.items()},
    }


def _describe_extern(node: Any, description: Description) -> None:
    kernel = node.node
    if _kind(kernel) in (*_WITH_SUBGRAPHS, "MultiOutput"):
        return
    place = _place_of(kernel)
    foreign = isinstance(kernel, ir.UserDefinedTritonKernel)
    if not foreign and (
        not V.graph.cpp_wrapper
        or _kind(kernel) in _THROUGH_DISPATCHER
        or isinstance(kernel, ir._CollectiveKernel)
        or getattr(kernel, "use_runtime_dispatch", False)
    ):
        description.dispatched = place
        for name in _reads(node):
            if name in V.graph.constants:
                description.before(name)
        return
    mutated = (name for output in node.get_outputs() for name in output.get_mutations())
    writes = [name for name in map(_real_name, mutated) if _is_tensor(name)]
    results: list[Any] = []
    if isinstance(kernel, ir.ExternKernelOut):
        writes.append(kernel.get_name())
    elif isinstance(kernel, ir.ExternKernelAlloc) and not (writes and not kernel.outputs):
        results = [one for one in kernel.outputs or [kernel] if isinstance(one, ir.Buffer)]
        results = [one.get_name() for one in results if one.has_tensor_output()]
    if not writes and not results:
        return
    op = {
        "name": place.op,
        "place": description.places(place),
        "reads": [description.before(name) for name in _reads(node)],
        "writes": [description.before(name) for name in writes],
        "results": [description.after(name) for name in results],
    }
    with contextlib.suppress(_UnboundError):
        op["call"] = _call_of(kernel, description)
    description.ops.append(op)


# The wrapper

_ALLOCATIONS = ("AllocateLine", "ReinterpretLine", "ReuseLine")


@dataclasses.dataclass
class _Graph:
    """Puts a probe around the lines of each of a scheduler's nodes."""

    scheduler: Any
    probe: str  # a variable in C++
    node: Any = None
    first_line: int = 0

    def __post_init__(self) -> None:
        self.wrapper: Any = V.graph.wrapper_code
        self.allocated: set[str] = set()
        if V.graph.cpp_wrapper:
            self.wrapper.header.splice(probe_code.CPP_HEADER)
            self.wrapper.writeline(probe_code.cpp_declaration(self.probe))
        else:
            self.wrapper.header.writeline(probe_code.PYTHON_HEADER)

    def begin(self, node: Any) -> None:
        self.node, self.first_line = node, len(self.wrapper.lines)

    def end(self) -> None:
        node, self.node = self.node, None
        if node is None:
            return
        self.scheduler.flush()  # the C++ back end would put several nodes into one call
        lines = self.wrapper.lines
        start, end = self.first_line, len(lines)
        while end > start and _kind(lines[end - 1]).startswith(("Free", "Exit")):
            end -= 1
        for i in range(self.first_line, end):
            if _kind(lines[i]) in _ALLOCATIONS:
                self.allocated.add(getattr(lines[i], "reused_as", lines[i].node).get_name())
            if _kind(lines[i]) in _ALLOCATIONS or _kind(lines[i]).startswith(("Enter", "Exit")):
                start = i + 1
            elif _kind(lines[i]) == "KernelCallLine":
                break
        description = Description()
        if isinstance(node, scheduling.ExternKernelSchedulerNode):
            _describe_extern(node, description)
        elif not isinstance(node, scheduling.NopKernelSchedulerNode):
            _describe_fused(node, self.allocated, description)
        if not description.ops and description.dispatched is None:
            return
        description.released = [
            line.node.get_name()
            for line in lines[end:]
            if _kind(line) == "FreeIfNotReusedLine"
            and _kind(line.node.get_output_spec()) == "FixedLayout"
            and not line.node.get_inputs_that_alias_output()
            and not line.node.get_mutation_names()
        ]
        code = self._code(description, node.get_device())
        if code.header:
            self.wrapper.header.writeline(code.header)
        lines.insert(end, code.after)
        lines.insert(start, code.before)

    def _code(self, description: Description, device: torch.device | None) -> probe_code.Lines:
        graph = V.graph
        names = {
            name: graph.allocated_constant_name.get(name) or name
            for name in description.before.items
            if graph.aot_mode and name in graph.constants
        }
        paths = graph.dynamo_flat_name_to_original_fqn
        text = description.text({key: paths.get(name, name) for key, name in names.items()})
        before, after = description.before.items, description.after.items
        if not graph.cpp_wrapper:
            sizes = [wrapping.pexpr(size) for size in description.sizes.items]
            return probe_code.in_python(text, before, after, sizes)
        sizes = [cpp_utils.cexpr(size) for size in description.sizes.items]
        on_gpu = graph.aot_mode and device is not None and device.type == "cuda"
        stream = "stream" if on_gpu else "nullptr"
        return probe_code.in_cpp(self.probe, text, before, after, sizes, stream)


class _Compilation:
    def __init__(self) -> None:
        self.graphs: list[_Graph] = []  # a subgraph is generated in the middle of its parent
        self.numbers = itertools.count()
        self.failure: Exception | None = None

    @contextlib.contextmanager
    def ours(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, TypeError, KeyError, AssertionError) as error:
            self.failure = self.failure or error
            raise


def _probing_codegen(original: Callable[..., Any]) -> Callable[..., Any]:
    def codegen(scheduler: Any, nodes: Any) -> Any:
        compilation = _local.compilation
        if compilation is None:
            return original(scheduler, nodes)
        with compilation.ours():
            graph = _Graph(scheduler, f"halfwatch_{next(compilation.numbers)}")
        compilation.graphs.append(graph)
        try:
            result = original(scheduler, nodes)
        finally:
            compilation.graphs.pop()
        with compilation.ours():
            assert graph.node is not None or not nodes, "the scheduler did not announce its nodes"
            graph.end()
        return result

    return codegen


def _probing_context(original: Callable[..., Any]) -> Callable[..., Any]:
    def enter_context(scheduler: Any, node: Any) -> Any:
        compilation = _local.compilation
        if compilation and compilation.graphs and compilation.graphs[-1].scheduler is scheduler:
            with compilation.ours():
                compilation.graphs[-1].end()
                compilation.graphs[-1].begin(node)
        return original(scheduler, node)

    return enter_context


def _install(patch: Patch) -> None:
    patch.wrap(scheduling.Scheduler, "_codegen", _probing_codegen)
    patch.wrap(scheduling.Scheduler, "enter_context", _probing_context)
    patch.wrap(ir.Pointwise, "make_loader", _placing_loader)


_patched = Patch(_install)


@contextlib.contextmanager
def _probing() -> Iterator[_Compilation]:
    compilation, outer = _Compilation(), _local.compilation
    try:
        with contextlib.ExitStack() as stack:
            with compilation.ours():
                stack.callback(_patched.leave, stack)
                _patched.enter(stack)
            _local.compilation = compilation
            yield compilation
    except Exception as error:
        if compilation.failure is not None:
            raise cannot_attach(repr(compilation.failure)) from error
        raise
    finally:
        _local.compilation = outer


def _with_probes(chosen: dict[str, Any], tag: str) -> dict[str, Any]:
    """The user's options, and ours, which change no arithmetic."""
    metadata = chosen.get("aot_inductor.metadata", config.aot_inductor.metadata)
    return chosen | {
        # The compile caches take this into their keys.
        "aot_inductor.metadata": {**metadata, METADATA_KEY: tag},
        # A kernel that overwrites its operand could be replayed only from a copy.
        "inplace_buffers": False,
        # A watch keeps its records by storage, and a pool would be one storage for all.
        "memory_planning": False,
    }


def compile_package(exported: Any, package_path: Any, options: dict[str, Any]) -> Any:
    chosen = dict(options.get("inductor_configs") or {})
    for name in ("allow_stack_allocation", "use_minimal_arrayref_interface"):
        if chosen.get(f"aot_inductor.{name}", getattr(config.aot_inductor, name, False)):
            raise _C.Error(f"probes take tensors, which aot_inductor.{name} does without; unset it")
    options = options | {"inductor_configs": _with_probes(chosen, str(probe_code.VERSION))}
    with _probing() as compilation:
        path = torch._inductor.aoti_compile_and_package(
            exported, package_path=package_path, **options
        )
    if next(compilation.numbers) == 0:
        raise cannot_attach("its scheduler did not run in this process")
    return path


# torch.compile


def is_inductor(backend: object) -> bool:
    return type(backend) is torch._TorchCompileInductorWrapper


@functools.cache
def _own_source() -> bytes:
    return b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))


def compile_graph(backend: Any, graph: torch.fx.GraphModule, inputs: Any) -> Any:
    """What `backend` compiles, with probes. Raises Error if that cannot be had."""
    # Two graphs that differ only in their names and lines are one to the caches, but not to us.
    parts = (part for part in graph.modules() if isinstance(part, torch.fx.GraphModule))
    names = [(module_of(node), lines_of(node)) for part in parts for node in part.graph.nodes]
    tag = hashlib.sha256(_own_source() + ascii(names).encode()).hexdigest()
    instrumented = copy.copy(backend)
    # A replayed CUDA graph would skip the probes.
    instrumented.config = _with_probes(backend.config, tag) | {"triton.cudagraphs": False}
    # The backward graph is compiled now, while Inductor is patched.
    backward = {"force_non_lazy_backward_lowering": True, "donated_buffer": False}
    try:
        with _probing(), torch._functorch.config.patch(backward):
            return instrumented(graph, inputs)
    except InductorError as error:
        raise _C.Error(f"Inductor failed: {error.inner_exception}") from error
    except (AttributeError, TypeError) as error:
        raise cannot_attach(repr(error)) from error


def _watched_call(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(graph: Any, inputs: Any) -> Any:
        attributes = vars(graph)
        if "has_probes" not in attributes:
            attributes["has_probes"] = probe_code.MARK in (graph.source_code or "")
        if attributes["has_probes"]:
            return _C.call_probed(original, graph, inputs)
        if _C.hook_active():
            _C.declare_unobserved(
                "compiled graph",
                "Inductor compiled it without probes; for a backward pass, watch the forward too",
            )
        return original(graph, inputs)

    return call


def watch_graphs(patch: Patch) -> None:
    patch.wrap(output_code.CompiledFxGraph, "__call__", _watched_call)
