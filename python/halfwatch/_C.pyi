from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

import torch

_Path: TypeAlias = str | PathLike[str]
_Computation: TypeAlias = Callable[[], list[torch.Tensor]]
_Method = TypeVar("_Method", bound=Callable[..., Any])

class Error(RuntimeError):
    """A bad option, a bad file or a failure of halfwatch's own. An op's error is never wrapped."""

class Stats:
    """What one pass over a tensor finds. A range is NaN when no element qualifies for it."""

    numel: int
    """How many elements were scanned."""
    nan: int
    """How many of them are NaN."""
    pos_inf: int
    """How many are +Inf."""
    neg_inf: int
    """How many are -Inf."""
    zeros: int
    """How many are zero, of either sign."""
    min: float
    """The least finite value."""
    max: float
    """The largest finite value."""
    min_abs: float
    """The least magnitude above zero."""

class TensorSummary:
    """A tensor that an op read or wrote."""

    dtype: str
    """The format's name, such as "fp16" or "fp8_e4m3fn"."""
    shape: list[int]
    """The size of each dimension."""
    stats: Stats | None
    """Its statistics, or None if it was never scanned."""
    name: str
    """For an operand, its argument's name in the op's schema."""
    from_: str
    """For an operand, the op that wrote it or the weight's name."""

class OpRecord:
    """One op that a watch saw."""

    index: int
    """Its number, from 1, among the ops on floating-point data."""
    op: str
    """Its name, such as "aten::pow", with no overload."""
    scope: str
    """The path of the module or Scope that it ran in."""
    outputs: list[TensorSummary]
    """What it wrote."""

class Finding:
    """A fault, blamed on the op where it began. A note has the same form."""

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
    """What went wrong."""
    op: str
    """The op's name, such as "aten::pow", with no overload."""
    scope: str
    """The path of its module or Scope, such as "encoder.block.7.layer.0"."""
    index: int
    """The op's number, as in OpRecord."""
    source: str
    """The "file:line" of your code that called the op, or empty."""
    operands: list[TensorSummary]
    """What the op read."""
    outputs: list[TensorSummary]
    """What the op wrote."""
    reason: str
    """Why the value is bad: the `why` line of the text."""
    consequence: str
    """What became of it: the `effect` line."""
    remedy: str
    """What to change: the `fix` line."""
    before: list[OpRecord]
    """The last few ops before this one."""
    trail: list[OpRecord]
    """The ops that carried the fault to where it was judged."""
    count: int
    """How often this kind arose at this op and scope."""
    received: bool
    """Whether the bad value came from another process."""
    rank: int | None
    """The rank of the process that found it, if that is known."""
    label: str
    """The label of the watch that found it."""
    capture: str
    """The file that it was saved to, or empty."""
    evidence: str
    """What the verdict rests on: "replay", "bound", "mask", "statistics" or "exception"."""
    callers: list[str]
    """A few of your frames above `source`, innermost first."""
    module: str
    """The module's path, also where a Scope overrides it."""
    true_max: float | None
    """For a value that did not fit, the largest magnitude that it should have had."""
    step: int
    """The step of a training run in which it first arose, from 0."""

class Site:
    """The totals of one op in one module, or of a module and all below it."""

    scope: str
    """The module's path."""
    op: str
    """The op's name, or empty for a whole module."""
    dtype: str
    """The format that the headroom is for; empty for a whole module."""
    calls: int
    """How many calls were added up."""
    stats: Stats
    """The statistics of all their outputs together."""
    headroom: float
    """Bits from the largest value to the format's limit; Inf for no value."""

class History:
    """The headroom of one module's own ops over a training run."""

    scope: str
    """The module's path."""
    steps: list[int]
    """At most 192, ascending. An old one stands for all the steps since the one before it."""
    headroom: list[float]
    """The least in each of those, in bits; -Inf for an overflow."""

class Trend:
    """A module whose values have been climbing steadily towards the limit of their format."""

    scope: str
    """The module's path."""
    op: str
    """The op of it that gets there first."""
    step: int
    """The last step at which it was seen in range."""
    headroom: float
    """The bits that it had left then."""
    overflow_step: int
    """About when it overflows, if it goes on so."""

class Unobserved:
    """Work that the watch could not read, or a suspect about which it has no evidence."""

    op: str
    """The op, or the name that the work was declared under."""
    reason: str
    """Why it could not be read or settled."""
    count: int
    """How often that happened."""

class Counts:
    """How much a watch saw, and what its limits made it drop."""

    ops: int
    """Ops that read or wrote floating-point data."""
    observed: int
    """Ops whose output was scanned."""
    excluded: int
    """Ops left out by `include` and `exclude`."""
    dropped_ops: int
    """Old ops that are not in `Report.ops`, because of `max_ops`."""
    dropped_findings: int
    """Findings past `max_findings`."""
    dropped_notes: int
    """Notes past `max_findings`."""
    dropped_sites: int
    """Calls that found no room under `max_sites`."""
    unsampled: int
    """Requests or steps that ran with no watch."""
    unexplained: int
    """Bad results whose cause no watch saw."""
    not_reproduced: int
    """Bad results that were right when the request ran again."""

class Counters:
    """What a monitor has counted. No count ever falls. `dict(counters)` has them all."""

    requests: int
    """Requests that have begun."""
    watched: int
    """Those that ran under a watch and have finished, reruns aside."""
    findings: int
    """Findings in the reports of requests, repeats included."""
    bad_results: int
    """Results with NaN or Inf, or all zero, that are not known to be meant."""
    not_reproduced: int
    """Bad results that were right when the request ran again."""
    def keys(self) -> list[str]:
        """The names of the counts."""
    def __getitem__(self, name: str, /) -> int: ...

class Report:
    """The result of a watch. It is immutable, and can be printed and pickled."""

    ok: bool
    """Whether there is no finding, at least one op was scanned, and nothing went unobserved."""
    first: Finding | None
    """The finding to look at first, if there is any."""
    findings: list[Finding]
    """All findings, earliest first. Rounded subnormals, then `min_headroom_bits`, come last."""
    notes: list[Finding]
    """Suspect values that proved harmless or were allowed, and near misses."""
    ops: list[OpRecord]
    """The most recent ops, oldest first."""
    sites: list[Site]
    """The totals of each op in each module, tightest headroom first."""
    modules: list[Site]
    """The totals of each module with all below it, tightest headroom first."""
    history: list[History]
    """The headroom of each module from step to step, tightest first. Gradients are left out, and so
    are ops that have overflowed with no harm done. Empty if no step has ended."""
    trends: list[Trend]
    """The modules that are on their way to an overflow, soonest first. They change no verdict."""
    unobserved: list[Unobserved]
    """What could not be read or settled, and why."""
    warnings: list[str]
    """What you should know although it does not bear on the verdict."""
    counts: Counts
    """How many ops were seen, and what was dropped."""
    label: str
    """The name that the `label` option gave the run."""
    rank: int | None
    """The rank of the process, if that is known."""
    target: str
    """The format that a forecast is for; empty for a watch."""
    def to_text(self, colour: bool = False) -> str:
        """The report as it is printed, with ANSI colours if asked."""
    def to_table(self) -> str:
        """A table with one line for each op."""
    def to_json(self) -> str:
        """The whole report, in the format that `load` reads."""
    def to_html(self) -> str:
        """One page with a chart and tables, which works offline."""
    def save(self, path: _Path) -> None:
        """Writes HTML if the name ends in ".html", else JSON. A failure leaves the old file."""
    @staticmethod
    def from_json(json: str) -> Report:
        """Reads what `to_json` gave. Raises Error if the text is no report."""
    @staticmethod
    def load(path: _Path) -> Report:
        """Reads a report that was saved as JSON. Raises Error if the file is no report."""

class Difference:
    """Where two runs part ways. A side is None if that run has no such op."""

    a: OpRecord | None
    """The op in the first run."""
    b: OpRecord | None
    """The op in the second run."""
    reason: str
    """How they differ."""

class Regression:
    """A site that is worse off than in a baseline."""

    scope: str
    """The site's module path."""
    op: str
    """The site's op."""
    finding: Finding | None
    """The new finding; None if the site only lost headroom."""
    dtype: str
    """For lost headroom, the format."""
    baseline_headroom: float
    """For lost headroom, the bits that the baseline had."""
    headroom: float
    """For lost headroom, the bits that are left."""

class Replay:
    """A captured op, run again on the CPU."""

    report: Report
    """The report at the time. Its first finding is the captured one."""
    op: str
    """The op that was run again."""
    narrow: list[TensorSummary]
    """Its outputs in the captured dtypes."""
    wide: list[TensorSummary]
    """Its outputs in fp64."""
    narrow_error: str
    """The message, if it threw in the captured dtypes."""
    wide_error: str
    """The message, if it threw in fp64."""
    reproduced: bool
    """Whether the narrow run failed as the captured one did."""

class Plan:
    """The ops to compute in fp32, as `find_plan` or `repair` found them, or as you write them."""

    class Entry:
        """One op in one module, or a pattern for several."""

        scope: str
        """A module path, in which `*` is a wildcard."""
        op: str
        """An op such as "aten::pow", in which `*` is a wildcard."""
        after: str | None
        """For a C++ torch::nn model, the module whose parameter was read last."""
        def __init__(self, scope: str, op: str, after: str | None = None) -> None: ...

    class Advice:
        """The entries of like modules, as a person would act on them."""

        modules: str
        """A pattern for the modules, such as `*.layer_norm`."""
        ops: list[str]
        """The ops to keep in fp32 there."""
        source: str
        """The "file:line" of the first of those ops, or empty."""
        why: str
        """What fails otherwise."""
        count: int
        """How many modules need it."""
        matched: int
        """How many modules the pattern matches."""

    class Submodule:
        """What `repair` changes in one submodule of an eager model, whose others are narrow."""

        path: str
        """As `named_modules()` spells it."""
        wide: bool
        """Whether its own weights stay in fp32."""
        inputs: str
        """The format that its inputs are cast to, or empty."""
        outputs: str
        """The format that its outputs are cast to, or empty."""
        why: str
        """The reason."""
        def __init__(
            self, path: str, wide: bool, inputs: str, outputs: str, why: str, /
        ) -> None: ...

    class ScaledTensor:
        """A weight or a result that a rescaled program holds times `2 ** -exponent`."""

        name: str
        """As the graph has it."""
        module: str
        """The module that computes it, or empty."""
        weight: bool
        """Whether the factor is in the stored weight."""
        exponent: int
        """Above 0 if it is scaled down."""
        headroom_before: float
        """In bits, on the given inputs."""
        headroom_after: float
        """The same, once it is scaled."""

    class Multiplication:
        """An op that rescaling has inserted."""

        tensor: str
        """The name of its operand."""
        module: str
        """The module of the first op that reads its result, or empty."""
        reader: str
        """That op."""
        factor: float
        """A power of two."""
        dtype: str
        """The format that it computes in."""

    class Rescaling:
        """What a repair has multiplied by powers of two."""

        tensors: list[Plan.ScaledTensor]
        """In the order of the graph, without views."""
        multiplications: list[Plan.Multiplication]
        """In the order of the graph."""
        headroom_before: float | None
        """The least headroom that a narrow value would have unscaled, in bits."""
        headroom_after: float | None
        """The least that one has. Both are of the given inputs."""

    entries: list[Entry]
    """What to compute in fp32."""
    verified: bool
    """Whether a run with the plan was ok and within the tolerance."""
    reason: str
    """Why no plan helps, if it is not verified."""
    error: float | None
    """The relative L2 distance from fp32 of the output that is furthest off."""
    passes: int
    """How many forward passes the search took."""
    advice: list[Advice]
    """The entries, grouped by kind of module."""
    dtype: str
    """From `repair`: the narrow format, such as "fp16"."""
    narrow_weights: float | None
    """From `repair`: the share of the weights that is narrow."""
    narrow_matmuls: float | None
    """From `repair`: the narrow share of the work of matmuls, convolutions and attention."""
    warnings: list[str]
    """What the verification does not cover."""
    covered: list[str]
    """From `repair`: the inputs and sizes that it does."""
    block_list: list[str] | None
    """From `repair`, for ONNX alone: the nodes that a converter must leave in fp32."""
    submodules: list[Submodule] | None
    """From `repair`, for an eager model alone."""
    rescaling: Rescaling | None
    """From `repair` with `rescale=True` alone."""
    def __init__(self, entries: Sequence[Entry] = ...) -> None: ...
    def __len__(self) -> int: ...
    def to_json(self) -> str:
        """The plan in the format that `load` reads."""
    def to_python(self) -> str:
        """Source that needs only torch, whose `patch(model)` repairs the fp32 model in place.

        Raises Error unless the plan is from the repair of an eager model.
        """
    def save(self, path: _Path) -> None:
        """Writes the plan as JSON. A failure leaves the old file whole."""
    @staticmethod
    def from_json(json: str) -> Plan:
        """Reads what `to_json` gave. Raises Error if the text is no plan."""
    @staticmethod
    def load(path: _Path) -> Plan:
        """Reads a saved plan. Raises Error if the file is no plan."""

def stats(tensor: torch.Tensor) -> Stats:
    """Scans a tensor, waiting for a GPU if need be. Raises Error for what cannot be read."""

def merge(reports: Sequence[Report]) -> Report:
    """Joins the reports of several ranks or runs. A fault comes before the ranks that got it."""

def diff(a: Report, b: Report, tolerance: float = 0.05) -> Difference | None:
    """The first op whose statistics differ by more than `tolerance` of its largest value."""

def regressions(baseline: Report, report: Report, bits: float = 1) -> list[Regression]:
    """The sites that gained a finding, then those that lost more than `bits` of headroom."""

def replay(capture: _Path) -> Replay:
    """Runs the op in a file from `capture_dir` again, in its own dtypes and in fp64."""

def last_report() -> Report:
    """The report of this thread's last `run`, `compare` or `forecast` that an exception ended."""

# The rest is for the package's own use.

OPTIONS: list[tuple[str, str, str]]  # name, placeholder, help
FLAGS: list[tuple[str, str, str]]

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
    def hears_this_thread(self) -> bool: ...
    def has_written(self, tensor: torch.Tensor, /) -> bool: ...
    def forget(self, tensor: torch.Tensor, /) -> None: ...
    def cut_short(self) -> None: ...
    def set_step(self, step: int, /) -> None: ...
    def begin_update(self, name: str, epsilon: float, weights: list[torch.Tensor], /) -> None: ...
    def end_update(self, skipped: bool, /) -> None: ...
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

class Entered:
    def close(self) -> None: ...

class Attempt: ...

class Sampler:
    def __init__(self, options: Options, sample_every: int, rerun: bool, /) -> None: ...
    def admit(self, step: int | None = None) -> bool: ...
    def watch_next(self, requests: int, /) -> None: ...
    def adopt(self, watch: Watch, /) -> None: ...
    def is_news(self, finding: Finding, /) -> bool: ...
    def look_at(
        self,
        tensors: list[torch.Tensor],
        numbers: list[float],
        arrays: list[torch.Tensor],
        report: Report | None,
        /,
    ) -> Attempt: ...
    def look_at_exception(self, message: str, report: Report | None, /) -> Attempt: ...
    def grant_rerun(self, first: Attempt, /) -> bool: ...
    def close(self, label: str, first: Attempt, second: Attempt | None, /) -> Report | None: ...
    def set_enabled(self, enabled: bool, /) -> None: ...
    def set_sample_every(self, sample_every: int, /) -> None: ...
    def counters(self) -> Counters: ...
    def report(self) -> Report: ...

class Handed:
    def is_open(self) -> bool: ...
    def is_new_here(self) -> bool: ...
    def take_over(self) -> Entered: ...

def ops_on_this_thread() -> int: ...
def worst_in(tensors: list[torch.Tensor], /) -> float: ...
def enter_apart() -> Entered: ...
def hand_over() -> Handed | None: ...

class ModulePaths:
    discovers: bool
    called: bool
    @staticmethod
    def opened() -> list[ModulePaths]: ...
    def __init__(self) -> None: ...
    def add(
        self, root: torch.nn.Module, stock_method: Callable[..., Any], /
    ) -> tuple[list[torch.nn.Module], list[torch.nn.Module]]: ...
    def forget(self, id: int, /) -> None: ...
    def open(self) -> bool: ...
    def leave(self) -> None: ...
    def close(self) -> None: ...
    def __contains__(self, module: torch.nn.Module, /) -> bool: ...

def call_module(
    module: torch.nn.Module,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    if_unknown: Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], None],
    /,
) -> Any: ...

class Place:
    def __init__(self, scope: str, lines: list[str], onnx_op: str, /) -> None: ...
    def call(self, fn: Callable[..., Any], /, *args: Any) -> Any: ...

def call_unheard(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...
def call_probed(graph: Callable[..., Any], *args: Any) -> Any: ...
def declare_warning(warning: str) -> None: ...
def formula_arity(name: str) -> int: ...
def enum_value(value: torch.dtype | torch.layout | torch.memory_format) -> int: ...

class Probe:
    def __init__(self, description: str) -> None: ...
    def before(self, tensors: tuple[torch.Tensor, ...], sizes: tuple[float, ...]) -> None: ...
    def after(self, tensors: tuple[torch.Tensor, ...]) -> None: ...

def become_host(hidden: list[str], standard: list[str], plain_ops: object, /) -> None: ...
def find_host_reads(data_ptr: object, to_dlpack: object, versioned: object, /) -> None: ...
def watch_host_reads(watched: bool, /) -> None: ...
def before_resize(memory: torch.UntypedStorage, /) -> None: ...
def hook_key() -> str: ...
def hook_active() -> bool: ...
def check_hook() -> None: ...
def declare_unobserved(name: str, reason: str, /) -> None: ...
def delay_scans(batch: int, /) -> None: ...
def entering(enter: _Method, /) -> _Method: ...
def leaving(exit: _Method, /) -> _Method: ...
def announce_termination(pipe: int, /) -> None: ...
def take_time_to_report() -> None: ...
def taken_out(tensor: torch.Tensor, /) -> None: ...
def stop_announcing_termination() -> bool: ...
def always_dense(enabled: bool, /) -> None: ...
def use_shortcuts(enabled: bool, /) -> None: ...
def claims(
    fn: Callable[[], list[torch.Tensor]], off: torch.Tensor, error: float, small: float, /
) -> list[dict[str, float]]: ...
def set_last_report(report: Report, /) -> None: ...
def write_file(path: _Path, text: str, /) -> None: ...
def for_this_rank(output: _Path, /) -> Path: ...
def with_children(own: Report, folder: _Path, /) -> Report: ...
def check_outputs(json: _Path, html: _Path, read: list[str], /) -> None: ...
def check_repair_outputs(model: _Path, json: _Path, read: list[str], /) -> None: ...
def held_to(report: Report, dtype: str, /) -> Report: ...
def under_either(narrow: Report, paired: Report, dtype: str, /) -> Report: ...
def against_baseline(baseline: Report, report: Report, bits: float, /) -> tuple[bool, str]: ...
def dtype_named(name: str, /) -> torch.dtype: ...
def made_up(text: str, /) -> torch.Tensor | None: ...
def read_arrays(file: _Path, /) -> Any: ...
def with_real_run(simulated: Report, real: Report, thrown: str, saw_casts: bool, /) -> Report: ...
def wants_one_dtype(op: str, /) -> bool: ...
def loses_small_values(tensor: torch.Tensor, dtype: torch.dtype, /) -> bool: ...
def simulate(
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

    def add_value(
        self, name: str, container: bool, external: bool, stays_wide: bool = False, /
    ) -> int: ...
    def add_onnx_node(
        self,
        kind: Kind,
        like: torch.FunctionSchema | None,
        name_op_neighbours_and_why_fixed: tuple[str, str, str, str],
        module: str,
        source: str,
        args: list[list[int]],
        results: list[int],
        /,
    ) -> int: ...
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

    class Shift:
        position: int
        value: int
        dtype: torch.dtype
        factors: list[float]
        shared: bool

    class Edit:
        dtype: torch.dtype
        casts: list[Conversion.Cast]
        masks: list[int]
        dtype_position: int | None
        borrows_type: bool
        shifts: list[Conversion.Shift]
        numbers: dict[int, int]
        epsilons: list[int]
        lift: int

    narrow: torch.dtype
    lowest: float
    edits: list[Edit]
    def is_narrow(self, value: int, /) -> bool: ...
    def is_mask(self, value: int, /) -> bool: ...
    def exponent(self, value: int, /) -> int: ...
    def stored(self, weight: torch.Tensor, value: int, /) -> torch.Tensor: ...

class Ranges:
    class Value:
        storage: int
        peak: float
        quietest: float
        real: bool
        unscaled: bool
        unlimited: bool
        mask: bool

    class Access:
        multiplied: Ranges.Access
        as_stored: Ranges.Access
        zeros: Ranges.Access

    class Operand:
        position: int
        value: int
        peak: float
        access: Ranges.Access

    class Node:
        operands: list[Ranges.Operand]
        masks: list[int]
        inside: float
        wide: bool
        view: bool
        opaque: bool

    values: list[Value]
    nodes: list[Node]
    most: float
    least: float

class Scales:
    class Node:
        def __init__(
            self,
            operands: list[int],
            numbers: dict[int, int],
            epsilons: list[int],
            guarded: set[int],
            inside: int,
            lift: int,
            /,
        ) -> None: ...

    def __init__(self, values: list[int], nodes: list[Node], inverses: set[int], /) -> None: ...

_Runner = Callable[[int], list[torch.Tensor]]

class RepairOptions:
    def __init__(
        self, tolerance: float, margin_bits: float, progress: Callable[[str], None] | None, /
    ) -> None: ...

class Deviation:
    error: float
    def add(
        self,
        got: list[torch.Tensor],
        want: list[torch.Tensor],
        narrow: torch.dtype,
        masks: bool,
        made_up: str,
        /,
    ) -> None: ...
    def within(self, tolerance: float, aim: float, /) -> bool: ...
    def text(self) -> str: ...

class Steps:
    source: int
    steps: list[list[torch.Tensor]]
    sizes: str
    def __init__(self, calls: list[list[torch.Tensor]], narrow: torch.dtype, /) -> None: ...

STEPS: int

def check_repair(dtype: torch.dtype, options: RepairOptions, inputs: int, /) -> None: ...
def aim_for(narrow: torch.dtype, tolerance: float, widest: float | None, /) -> float: ...
def first_step(size: int, /) -> int: ...
def grows(peaks: list[float], /) -> bool: ...
def may_grow(op: str, /) -> bool: ...
def has_outlier(tensor: torch.Tensor, largest: float, /) -> bool: ...
def exponent_rule(op: str, overload: str, power: float, /) -> str: ...
def needs_digits(op: str, /) -> bool: ...
def covered_by_inputs(count: int, /) -> str: ...
def covered_by_growth(sizes: str, /) -> str: ...
def resized(tensor: torch.Tensor, shape: list[int], narrow: torch.dtype, /) -> torch.Tensor: ...
def eager_plan(
    dtype: str,
    submodules: list[Plan.Submodule],
    modules: list[str],
    error: float,
    passes: int,
    narrow_weights: float | None,
    covered: list[str],
    warnings: list[str],
    /,
) -> Plan: ...

class Repair:
    plan: Plan
    conversion: Conversion
    def __init__(
        self,
        graph: Graph,
        inputs: int,
        limits: list[str],
        free_sizes: str,
        beyond_limits: bool,
        observed: Callable[[Observer], _Runner],
        written: Callable[[Conversion], _Runner],
        dtype: torch.dtype,
        options: RepairOptions,
        unfused: bool,
        solver: Callable[[Ranges], Scales] | None,
        /,
    ) -> None: ...
    def set_block_list(self, names: list[str], /) -> None: ...
    def warn(self, warning: str, /) -> None: ...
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
