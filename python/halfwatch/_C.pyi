from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal, TypeAlias

import torch

_Path: TypeAlias = str | PathLike[str]
_Computation: TypeAlias = Callable[[], list[torch.Tensor]]

class Error(RuntimeError): ...

class Stats:
    numel: int
    nan: int
    pos_inf: int
    neg_inf: int
    zeros: int
    min: float
    max: float
    min_abs: float

class TensorSummary:
    dtype: str
    shape: list[int]
    stats: Stats | None
    name: str
    from_: str

class OpRecord:
    index: int
    op: str
    scope: str
    outputs: list[TensorSummary]

class Finding:
    kind: Literal[
        "overflow",
        "underflow",
        "collapse",
        "nan",
        "bad_input",
        "uninitialized",
        "scalar_overflow",
        "dtype_mismatch",
        "unsupported_dtype",
        "precision_loss",
        "near_miss",
    ]
    op: str
    scope: str
    index: int
    source: str
    operands: list[TensorSummary]
    outputs: list[TensorSummary]
    reason: str
    consequence: str
    remedy: str
    before: list[OpRecord]
    trail: list[OpRecord]
    count: int
    received: bool
    rank: int | None
    label: str
    capture: str
    evidence: str
    callers: list[str]
    module: str
    true_max: float | None

class Site:
    scope: str
    op: str
    dtype: str
    calls: int
    stats: Stats
    headroom: float

class Unobserved:
    op: str
    reason: str
    count: int

class Counts:
    ops: int
    observed: int
    excluded: int
    dropped_ops: int
    dropped_findings: int
    dropped_notes: int
    dropped_sites: int

class Report:
    ok: bool
    first: Finding | None
    findings: list[Finding]
    notes: list[Finding]
    ops: list[OpRecord]
    sites: list[Site]
    modules: list[Site]
    unobserved: list[Unobserved]
    warnings: list[str]
    counts: Counts
    label: str
    rank: int | None
    target: str
    def to_text(self, colour: bool = False) -> str: ...
    def to_table(self) -> str: ...
    def to_json(self) -> str: ...
    def to_html(self) -> str: ...
    def save(self, path: _Path) -> None: ...
    @staticmethod
    def from_json(json: str) -> Report: ...
    @staticmethod
    def load(path: _Path) -> Report: ...

class Difference:
    a: OpRecord | None
    b: OpRecord | None
    reason: str

class Regression:
    scope: str
    op: str
    finding: Finding | None
    dtype: str
    baseline_headroom: float
    headroom: float

class Replay:
    report: Report
    op: str
    narrow: list[TensorSummary]
    wide: list[TensorSummary]
    narrow_error: str
    wide_error: str
    reproduced: bool

class Plan:
    class Entry:
        scope: str
        op: str
        after: str | None
        def __init__(self, scope: str, op: str, after: str | None = None) -> None: ...

    class Advice:
        modules: str
        ops: list[str]
        source: str
        why: str
        count: int
        matched: int

    entries: list[Entry]
    verified: bool
    reason: str
    error: float | None
    passes: int
    advice: list[Advice]
    dtype: str
    narrow_weights: float | None
    narrow_matmuls: float | None
    warnings: list[str]
    def __init__(self, entries: Sequence[Entry] = ...) -> None: ...
    def __len__(self) -> int: ...
    def to_json(self) -> str: ...
    def save(self, path: _Path) -> None: ...
    @staticmethod
    def from_json(json: str) -> Plan: ...
    @staticmethod
    def load(path: _Path) -> Plan: ...

def stats(tensor: torch.Tensor) -> Stats: ...
def merge(reports: Sequence[Report]) -> Report: ...
def diff(a: Report, b: Report, tolerance: float = 0.05) -> Difference | None: ...
def regressions(baseline: Report, report: Report, bits: float = 1) -> list[Regression]: ...
def replay(capture: _Path) -> Replay: ...

# The rest is for the package's own use.

OPTIONS: list[tuple[str, str, str]]  # name, placeholder, help

class Modules:
    def __init__(
        self,
        scripted: list[tuple[str, str]] = ...,
        model: torch.nn.Module = ...,
        script_class: object = ...,
        /,
    ) -> None: ...

class Options:
    model: Modules
    callback: Callable[[Finding], None] | None
    rank: int | None

class Watch:
    def __init__(self, options: Options, /) -> None: ...
    def record(self, name: str, tensor: torch.Tensor, /) -> None: ...
    def name_modules(self, model: Modules, /) -> None: ...
    def unobserved(self, name: str, reason: str, /) -> None: ...
    def warn(self, warning: str, /) -> None: ...
    def mark_results(self, results: list[torch.Tensor], /) -> None: ...
    def finish(self) -> Report: ...

class Scope:
    def __init__(self, name: str, /) -> None: ...
    def close(self) -> None: ...

class Attach:
    def __init__(self, watch: Watch, /) -> None: ...
    def close(self) -> None: ...

class Apply:
    def __init__(self, plan: Plan, model: Modules, /) -> None: ...
    def unmatched(self) -> list[Plan.Entry]: ...
    def close(self) -> None: ...

class ModulePaths:
    def __init__(self) -> None: ...
    def add(
        self, root: torch.nn.Module, stock_method: Callable[..., Any], /
    ) -> tuple[list[torch.nn.Module], list[torch.nn.Module]]: ...
    def forget(self, id: int, /) -> None: ...
    def open(self) -> None: ...
    def close(self) -> None: ...
    def __contains__(self, module: torch.nn.Module, /) -> bool: ...

def call_module(
    module: torch.nn.Module,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    if_unknown: Callable[[torch.nn.Module], None],
    /,
) -> Any: ...
def call_in_module(
    path: str, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], /
) -> Any: ...
def call_unheard(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...
def call_probed(graph: Callable[..., Any], *args: Any) -> Any: ...
def declare_warning(warning: str) -> None: ...
def formula_arity(name: str) -> int: ...
def enum_value(value: torch.dtype | torch.layout | torch.memory_format) -> int: ...

class Probe:
    def __init__(self, description: str) -> None: ...
    def before(self, tensors: tuple[torch.Tensor, ...], sizes: tuple[float, ...]) -> None: ...
    def after(self, tensors: tuple[torch.Tensor, ...]) -> None: ...

def override_lines(lines: list[str], /) -> None: ...
def become_host(library_folders: list[str], local_ops: object, /) -> None: ...
def is_distributed(kind: type, /) -> bool: ...
def before_resize(memory: torch.UntypedStorage, /) -> None: ...
def hook_key() -> str: ...
def hook_active() -> bool: ...
def check_hook() -> None: ...
def declare_unobserved(name: str, reason: str, /) -> None: ...
def delay_scans(batch: int, /) -> None: ...
def use_shortcuts(enabled: bool, /) -> None: ...
def last_report() -> Report: ...
def set_last_report(report: Report, /) -> None: ...
def write_file(path: _Path, text: str, /) -> None: ...
def check_outputs(json: _Path, html: _Path, read: list[str], /) -> None: ...
def check_repair_outputs(model: _Path, json: _Path, read: list[str], /) -> None: ...
def held_to(report: Report, dtype: str, /) -> Report: ...
def against_baseline(baseline: Report, report: Report, bits: float, /) -> tuple[bool, str]: ...
def dtype_named(name: str, /) -> torch.dtype: ...
def read_arrays(file: _Path, /) -> Any: ...
def forecast(
    fn: _Computation, dtype: torch.dtype, options: Options, narrow_casts: bool, /
) -> Report: ...
def compare(fn: _Computation, options: Options, tolerance: float, /) -> Report: ...
def repeat(fn: _Computation, times: int, options: Options, /) -> Difference | None: ...
def find_plan(
    fn: _Computation, options: Options, tolerance: float, progress: Callable[[str], None] | None, /
) -> Plan: ...

class Graph:
    class Kind:
        input: Graph.Kind
        weight: Graph.Kind
        op: Graph.Kind
        view: Graph.Kind
        store: Graph.Kind
        opaque: Graph.Kind

    def add_value(self, container: bool, external: bool, /) -> int: ...
    def add_node(
        self,
        kind: Kind,
        op: torch.FunctionSchema | str,
        module: str,
        source: str,
        args: list[list[int]],
        results: list[int],
        /,
    ) -> None: ...

class Observer:
    def saw(self, index: int, args: list[Any], results: list[Any], /) -> None: ...

class Conversion:
    class Cast:
        position: int
        value: int
        dtype: torch.dtype
        saturates: bool
        shared: bool

    class Edit:
        dtype: torch.dtype
        casts: list[Conversion.Cast]
        masks: list[int]
        dtype_position: int | None
        borrows_type: bool

    narrow: torch.dtype
    lowest: float
    edits: list[Edit]
    def is_narrow(self, value: int, /) -> bool: ...
    def stored(self, weight: torch.Tensor, value: int, /) -> torch.Tensor: ...

_Runner = Callable[[int], list[torch.Tensor]]

class RepairOptions:
    def __init__(
        self, tolerance: float, margin_bits: float, progress: Callable[[str], None] | None, /
    ) -> None: ...

class Repair:
    plan: Plan
    conversion: Conversion
    def __init__(
        self,
        graph: Graph,
        inputs: int,
        observed: Callable[[Observer], _Runner],
        written: Callable[[Conversion], _Runner],
        dtype: torch.dtype,
        options: RepairOptions,
        unfused: bool,
        /,
    ) -> None: ...
    def verify(self, written: _Runner, what: str, /) -> None: ...
    def check(self) -> None: ...

class ScriptRepair:
    search: Repair
    def __init__(
        self,
        model: object,
        calls: list[tuple[tuple[Any, ...], dict[str, Any]]],
        dtype: torch.dtype,
        options: RepairOptions,
        unfused: bool,
        /,
    ) -> None: ...
    def write(self) -> object: ...

def read_calls(model: object, texts: list[str], /) -> list[tuple[Any, ...]]: ...
