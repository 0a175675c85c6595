"""Chooses the exponents, with few multiplications.

To count them exactly would take a search that grows too fast with the graph. So a few linear
programs find where they are, and then a small search finds whole numbers.
"""

from collections.abc import Callable, Collection, Sequence

from .. import _C
from .exponents import Call
from .goals import SIZE, SUBNORMAL, Problem
from .highs import INFINITY, require

# To price a multiplication by its bits would spread them over many. So each round makes the large
# shifts of the last one cheaper and the small ones dearer.
_ROUNDS = 3
_ZERO = 1e-4


def _relaxed(problem: Problem) -> list[float]:
    """With fractions for exponents, and no regard for what cannot fit."""
    program = problem.program
    while True:
        solution = program.solve()
        assert solution is not None
        missed = [x for x in problem.overflows if solution[x] > _ZERO and program.costs[x]]
        if not missed:
            break
        for slack in missed:
            program.costs[slack] = 0
    for _ in range(_ROUNDS):
        if all(solution[up] + solution[down] < _ZERO for up, down, _ in problem.shifts):
            break
        for up, down, price in problem.shifts:
            bits = solution[up] + solution[down]
            program.costs[up] = program.costs[down] = price / (bits + 1)
        solution = program.solve() or solution
    return solution


def _whole(problem: Problem, relaxed: list[float]) -> list[float] | None:
    """It inserts no more multiplications, unless whole numbers need them."""
    program = problem.program
    for terms, least, most, price in problem.wishes:
        slack = program.slack(price)
        if least > -INFINITY:
            program.require({**terms, slack: 1}, least=least)
        if most < INFINITY:
            program.require({**terms, slack: -1}, most=most)
    upper = program.upper.copy()
    for up, down, _ in problem.shifts:
        program.costs[up] = program.costs[down] = SIZE
        if relaxed[up] + relaxed[down] < _ZERO:
            program.costs[up] = program.costs[down] = SUBNORMAL / 2
            program.upper[up] = program.upper[down] = 0
    for slack in problem.overflows:
        program.upper[slack] = 0 if program.costs[slack] else INFINITY
    if (solution := program.solve(whole=True)) is not None:
        return solution
    program.upper = upper
    return program.solve(whole=True)


def solver(
    calls: Sequence[Call], unscaled: Collection[int] = ()
) -> Callable[[_C.Ranges], _C.Scales]:
    """`calls` has one for each node. The values in `unscaled` keep the exponent 0."""
    require()

    def solve(ranges: _C.Ranges) -> _C.Scales:
        problem = Problem(ranges, calls, unscaled)
        solution = _whole(problem, _relaxed(problem)) if problem.is_tight else None
        if solution and (faint := problem.faint_means(solution)):
            problem = Problem(ranges, calls, unscaled, faint)
            solution = _whole(problem, _relaxed(problem))
        return problem.scales(solution or [0] * len(problem.program.costs))

    return solve
