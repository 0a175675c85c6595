"""A rescaled program with nothing made narrow, which must give what the original gives."""

import random
import types

import torch

from halfwatch import _C
from halfwatch._repair import exported, scales
from halfwatch._repair.repair import ExportedRepair

OPTIONS = _C.RepairOptions(0.01, 1, None)


class ScalesAlone:
    """Stands in for a conversion."""

    narrow, lowest = torch.float32, None

    def __init__(self, conversion):
        self.exponent = conversion.exponent
        self.edits = [
            types.SimpleNamespace(
                dtype=torch.float32,
                casts=[],
                masks=[],
                epsilons=[],
                dtype_position=None,
                borrows_type=False,
                numbers=edit.numbers,
                lift=edit.lift,
                shifts=list(map(self._wide, edit.shifts)),
            )
            for edit in conversion.edits
        ]

    @staticmethod
    def _wide(shift):
        kept = {name: getattr(shift, name) for name in ("position", "value", "factors", "shared")}
        return types.SimpleNamespace(dtype=torch.float32, **kept)

    def is_narrow(self, value):
        return False

    is_mask = is_narrow

    def stored(self, weight, value):
        return weight * 2.0 ** -self.exponent(value) if self.exponent(value) else weight.clone()


def rescaled(program, calls):
    """The plan, the repaired program and the one with its scales alone."""
    flat = [exported.flat_inputs(program, call, {}) for call in calls]
    found = ExportedRepair(program, flat, torch.float16, OPTIONS, unfused=False, rescale=True)
    found.search.check()
    alone = found._source.write(ScalesAlone(found.search.conversion))
    return found.search.plan, found.write(), alone


def rescaled_onnx(model, calls):
    """The same, of what load_onnx returns."""
    from halfwatch._onnx.files import File
    from halfwatch._onnx.repair import OnnxRepair

    given = [(call, {}) for call in calls]
    found = OnnxRepair(model.file, given, torch.float16, OPTIONS, torch.float32, rescale=True)
    found.search.check()
    alone = File(found._written(ScalesAlone(found.search.conversion)), model.file.data_files)
    return found.search.plan, type(model)(found.write()), type(model)(alone)


def only_positions(plan):
    """Whether all that stays in fp32 is computed from integers alone."""
    return all("computes with positions" in advice.why for advice in plan.advice)


def scramble(monkeypatch, seed):
    """Has the solver aim at random exponents, with any multiplications, to try every rule."""
    choose, whole = random.Random(seed).choice, scales._whole

    class Scrambled(scales.Problem):
        def __init__(self, *args):
            super().__init__(*args)
            self.is_tight = True
            aims = [(terms, choose((-3, -2, -1, 1, 2, 3))) for terms, *_ in self.wishes]
            self.wishes = [(terms, aim, aim, 1) for terms, aim in aims]

    monkeypatch.setattr(scales, "Problem", Scrambled)
    monkeypatch.setattr(scales, "_whole", lambda problem, x: whole(problem, [1] * len(x)))
