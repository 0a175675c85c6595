"""A linear program, solved by HiGHS."""

import time
from collections.abc import Mapping
from typing import Any

from .. import _C

Sum = Mapping[int, float]  # of variables, each with its factor

SECONDS = 120
# The search for whole numbers ends at one of these, which unlike the time are the same in each run.
_NODES, _GAP = 200, 0.05
INFINITY = float("inf")


def require() -> Any:
    try:
        import highspy
    except ImportError as error:
        raise _C.Error(f"rescaling needs {error.name}: pip install 'halfwatch[rescale]'") from None
    return highspy


class LinearProgram:
    """Its lists may be changed from one solution to the next."""

    def __init__(self) -> None:
        self.costs: list[float] = []
        self.lower: list[float] = []
        self.upper: list[float] = []
        self._whole: list[bool] = []
        self._rows: list[tuple[Sum, float, float]] = []
        self._deadline = time.monotonic() + SECONDS

    def integer(self, bound: int) -> int:
        return self._add(0, -bound, bound, True)

    def slack(self, cost: float) -> int:
        return self._add(cost, 0, INFINITY, False)

    def _add(self, cost: float, lower: float, upper: float, whole: bool) -> int:
        self.costs.append(cost)
        self.lower.append(lower)
        self.upper.append(upper)
        self._whole.append(whole)
        return len(self.costs) - 1

    def require(self, terms: Sum, least: float = -INFINITY, most: float = INFINITY) -> None:
        self._rows.append((terms, least, most))

    def _model(self, whole: bool) -> Any:
        highspy = require()
        model = highspy.HighsLp()
        model.num_col_, model.num_row_ = len(self.costs), len(self._rows)
        model.col_cost_, model.col_lower_, model.col_upper_ = self.costs, self.lower, self.upper
        model.row_lower_ = [least for _, least, _ in self._rows]
        model.row_upper_ = [most for _, _, most in self._rows]
        starts = [0]
        for terms, _, _ in self._rows:
            starts.append(starts[-1] + len(terms))
        matrix = model.a_matrix_
        matrix.format_, matrix.start_ = highspy.MatrixFormat.kRowwise, starts
        matrix.index_ = [variable for terms, _, _ in self._rows for variable in terms]
        matrix.value_ = [factor for terms, _, _ in self._rows for factor in terms.values()]
        if whole:
            kinds = highspy.HighsVarType
            model.integrality_ = [kinds.kInteger if x else kinds.kContinuous for x in self._whole]
        return model

    def solve(self, whole: bool = False) -> list[float] | None:
        """None if it finds no solution. Without `whole`, an integer may be a fraction."""
        if not self.costs:
            return []
        highspy = require()
        solver = highspy.Highs()
        left = max(self._deadline - time.monotonic(), 0.0)
        options = {"output_flag": False, "parallel": "off", "time_limit": left}
        for name, setting in (options | {"mip_max_nodes": _NODES, "mip_rel_gap": _GAP}).items():
            solver.setOptionValue(name, setting)
        solver.passModel(self._model(whole))
        solver.run()
        # What it has by then would depend on the machine's speed.
        if solver.getModelStatus() == highspy.HighsModelStatus.kTimeLimit:
            raise _C.Error(f"repair: HiGHS found no scales in {SECONDS} s; rescale it in parts")
        if solver.getInfo().primal_solution_status != highspy.kSolutionStatusFeasible:
            return None
        return list(solver.getSolution().col_value)
