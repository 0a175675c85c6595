"""Runs converted copies of an eager model, and holds them to the fp32 one."""

import contextlib
import dataclasses
import functools
import math
import sys
import traceback
from collections.abc import Callable

import torch

from .. import _C
from .._base.text import cause_of
from .._watch.models import tensors_in
from .._watch.watch import run
from .patch import patch
from .profile import MASK, Call, copy_of, leaves_of, peak_of, tensors_of, with_tensors
from .rewrite import outputs_in


@dataclasses.dataclass
class Fault:
    scope: str
    why: str
    mismatch: bool = False  # of dtypes, perhaps
    of_result: bool = False


@dataclasses.dataclass
class Trial:
    off: _C.Deviation = dataclasses.field(default_factory=_C.Deviation)
    faults: list[Fault] = dataclasses.field(default_factory=list)
    threw: bool = False

    def __str__(self) -> str:
        return self.faults[0].why if self.faults else self.off.text()


def short(op: str) -> str:
    return op.removeprefix("aten::")


def needs_digits(op: str) -> str:
    return f"{short(op)} needs all the digits of its operand"


def cause_in(finding: _C.Finding) -> str:
    return f"{finding.kind} in {short(finding.op)}: {finding.reason}"


def is_edge(scope: str, op: str) -> bool:
    """Whether it may be the cast of the model's result."""
    return not scope and op in ("aten::to", "aten::masked_fill")


def is_stock(module: torch.nn.Module) -> bool:
    """One of torch's own layers, which wants and gives the dtype of its weights."""
    return type(module).__module__.startswith("torch.nn.") and not any(module.children())


def _thrower(error: Exception, model: torch.nn.Module) -> str:
    paths = {id(module): path for path, module in model.named_modules()}
    owners = (id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__))
    return ["", *(paths[owner] for owner in owners if owner in paths)][-1]


class Trials:
    def __init__(
        self,
        model: torch.nn.Module,
        calls: list[Call],
        dtype: torch.dtype,
        margin_bits: float,
        progress: Callable[[str], None] | None,
    ) -> None:
        self.model, self.calls, self.dtype, self.margin_bits = model, calls, dtype, margin_bits
        self.name = "fp16" if dtype == torch.float16 else "bf16"
        format = torch.finfo(dtype)
        self.rounds_to_zero = format.tiny * format.eps / 2  # as does all below it
        self.passes = 0
        self._progress = progress
        self._truth = self.in_fp32(copy_of(model))
        self.report("in fp32")
        floats = [x for outputs in self._truth for x in outputs if x.is_floating_point()]
        self._masks = any(bool((x <= MASK).any()) for x in floats)

    def report(self, text: str) -> None:
        self.passes += 1
        plain = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
        line = f"halfwatch: pass {self.passes}, {plain}"
        if self._progress:
            self._progress(line)
        elif sys.stderr and sys.stderr.isatty():
            print(line, file=sys.stderr)

    def call(self, model: torch.nn.Module, call: Call, dtype: torch.dtype) -> object:
        args, kwargs = with_tensors(call, tensors_of(call), dtype)
        return model(*args, **kwargs)

    def in_fp32(self, model: torch.nn.Module) -> list[list[torch.Tensor]]:
        truth = []
        for number, call in enumerate(self.calls, 1):
            try:
                result = self.call(model, call, torch.float32)
            except Exception as error:
                raise _C.Error(
                    f"repair: the fp32 model threw on input {number}: {cause_of(error)}"
                ) from error
            if not (outputs := outputs_in(list(leaves_of(result)))):
                raise _C.Error("repair: the model returns no tensor, so there is nothing to verify")
            truth.append([x.clone() for x in outputs])
        return truth

    def why_hopeless(self, returns_fp32: bool) -> str:
        """What no choice of modules could mend, or ""."""
        for number, outputs in enumerate(self._truth, 1):
            if any(bool(x.isnan().any()) for x in outputs):
                return f"the fp32 model itself returns NaN for input {number}"
        for what, values, zero in (
            ("an input", self.calls, 0.0),  # a faint one may not matter
            ("the result", [] if returns_fp32 else self._truth, self.rounds_to_zero),
        ):
            peak = max(map(peak_of, tensors_of(values)), default=0)
            if peak > torch.finfo(self.dtype).max or 0 < peak <= zero:
                return (
                    f"{what} reaches {peak:.6g}, which does not fit {self.name}; "
                    "scale it, or use bf16"
                )
        return ""

    def repeats_itself(self, tolerance: float) -> bool:
        off = _C.Deviation()
        for got, want in zip(self.in_fp32(copy_of(self.model)), self._truth, strict=True):
            off.add(got, want, self.dtype, self._masks, "")
        return off.within(tolerance, tolerance)

    def converted(self, submodules: list[_C.Plan.Submodule]) -> torch.nn.Module:
        model = copy_of(self.model)
        patch(model, self.dtype, submodules)
        return model

    def returning_fp32(self) -> set[str]:
        """The modules whose own code gives fp32 after `.half()`, as far as that runs."""
        model, found = self.converted([]), set()

        def note(path: str, _: object, args: object, outputs: object) -> None:
            if any(x.dtype == torch.float32 for x in tensors_in(outputs)):
                found.add(path)

        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule) and not is_stock(module):
                module.register_forward_hook(functools.partial(note, path))
        with contextlib.suppress(Exception):
            self.call(model, self.calls[0], self.dtype)
        self.report(f"in {self.name} throughout")
        return found

    def watched(self, model: torch.nn.Module, call: Call) -> tuple[object, _C.Report]:
        args, kwargs = with_tensors(call, tensors_of(call), self.dtype)
        return run(lambda: model(*args, **kwargs), model, compiled="eager")

    def attempt(self, submodules: list[_C.Plan.Submodule]) -> Trial:
        model, trial = self.converted(submodules), Trial()
        for call, truth in zip(self.calls, self._truth, strict=True):
            try:
                result, report = self.watched(model, call)
            except Exception as error:
                trial.threw = True
                earlier = [one for one in _C.last_report().findings if one.evidence != "exception"]
                trial.faults += [Fault(one.module, cause_in(one)) for one in earlier] or [
                    Fault(_thrower(error, model), f"it throws: {cause_of(error)}", mismatch=True)
                ]
                break
            trial.off.add(outputs_in(list(leaves_of(result))), truth, self.dtype, self._masks, "")
            trial.faults += [Fault(one.module, cause_in(one)) for one in report.findings]
            trial.faults += [
                Fault(site.scope, needs_digits(site.op))
                for site in report.sites
                if site.dtype == self.name and _C.needs_digits(site.op)
            ]
            # An Inf with no finding is harmless. The model's result has no other dtype to go to.
            trial.faults += [
                Fault(
                    site.scope,
                    f"{short(site.op)} has only {site.headroom:.2g} bits of headroom",
                )
                for site in report.sites
                if site.dtype == self.name
                and -math.inf < site.headroom < self.margin_bits
                and not is_edge(site.scope, site.op)
            ]
        return trial
