"""Names the first op that overflows or collapses to zero in fp16, bf16 or fp8."""

from ._base import version as _version  # noqa: F401  (must run before the binding loads)

# isort: split
from . import testing
from ._C import (
    Counters,
    Counts,
    Difference,
    Error,
    Finding,
    History,
    OpRecord,
    Plan,
    Regression,
    Replay,
    Report,
    Site,
    Stats,
    TensorSummary,
    Trend,
    Unobserved,
    diff,
    last_report,
    merge,
    regressions,
    replay,
    stats,
)
from ._onnx.api import load_onnx, node_block_list
from ._repair.repair import repair
from ._watch import process as _process
from ._watch.monitor import Monitor
from ._watch.options import FindingError, Options
from ._watch.package import compile_package
from ._watch.remedy import Apply, apply, compare, find_plan, forecast, repeat
from ._watch.watch import Scope, Watch, run, watch

__all__ = [
    "Apply",
    "Counters",
    "Counts",
    "Difference",
    "Error",
    "Finding",
    "FindingError",
    "History",
    "Monitor",
    "OpRecord",
    "Options",
    "Plan",
    "Regression",
    "Replay",
    "Report",
    "Scope",
    "Site",
    "Stats",
    "TensorSummary",
    "Trend",
    "Unobserved",
    "Watch",
    "apply",
    "compare",
    "compile_package",
    "diff",
    "find_plan",
    "forecast",
    "last_report",
    "load_onnx",
    "merge",
    "node_block_list",
    "regressions",
    "repair",
    "repeat",
    "replay",
    "run",
    "stats",
    "testing",
    "watch",
]

_process.join_the_parents_watches()
