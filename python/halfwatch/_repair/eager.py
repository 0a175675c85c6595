"""The search for the submodules of an eager model that must stay in fp32. See docs/fixing.md."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from .. import _C
from .._base.text import cause_of
from .._watch.models import tensors_in
from .._watch.names import Patched
from .._watch.remedy import simulate
from .edges import cast
from .layout import Choice, Layout, kind_of
from .profile import Call, Profile, copy_of, tensors_of, with_tensors
from .trials import Fault, Trial, Trials, cause_in, is_edge, is_stock, needs_digits, short

# A kind of module is always tried as a whole, and layer by layer for so many passes.
_MOST_PASSES = 50
_UNREACHED = "no input reached it, so it is not verified"
_OUTLIER = "on another input, an outlier can arise in any layer"


def repair_module(
    model: torch.nn.Module,
    calls: list[Call],
    dtype: torch.dtype,
    tolerance: float,
    margin_bits: float,
    progress: Callable[[str], None] | None,
) -> tuple[torch.nn.Module, _C.Plan]:
    if any(x.dtype in (torch.float16, torch.bfloat16) for x in model.parameters()):
        raise _C.Error("repair: the model has weights in 16 bits; give the fp32 original")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(Patched(None, eagerly=True))
        for device in {"cpu", *(x.device.type for x in model.parameters())} - {"meta"}:
            stack.enter_context(torch.autocast(device, enabled=False))
        return _Search(Trials(model, calls, dtype, margin_bits, progress), tolerance).run()


class _Search:
    def __init__(self, trials: Trials, tolerance: float) -> None:
        self._trials, self._tolerance = trials, tolerance
        self._aim = _C.aim_for(trials.dtype, tolerance, None)
        returning_fp32 = trials.returning_fp32()
        if reason := trials.why_hopeless("" in returning_fp32):
            self._refuse(reason)
        model = copy_of(trials.model)
        with Profile(model) as profile:
            trials.in_fp32(model)
        self._layout = Layout(trials.model, profile, trials.dtype, trials.margin_bits)
        self._layout.returning_fp32 = returning_fp32
        self._choice = Choice()
        self._pinned: set[str] = set()  # for what the given inputs cannot show
        self._covered = [_C.covered_by_inputs(len(trials.calls))]
        self._warnings: list[str] = []
        self._heeds_faults = True

    def _refuse(self, reason: str) -> NoReturn:
        raise _C.Error(f"no repair for {self._trials.name}: {reason}")

    def run(self) -> tuple[torch.nn.Module, _C.Plan]:
        self._start_from_ranges()
        self._allow_for_outliers()
        self._keep_epsilons()
        self._keep_unreached()
        self._settle()
        self._prune()
        while self._widen_what_grows():
            self._settle()
        layout, trials = self._layout, self._trials
        submodules = layout.submodules(self._choice)
        return trials.converted(submodules), _C.eager_plan(
            layout.name,
            submodules,
            list(layout.modules),
            self._current.off.error,
            trials.passes,
            layout.narrow_share(self._choice),
            self._covered,
            self._warnings,
        )

    def _module_at(self, scope: str) -> str:
        return self._layout.ancestors(scope, and_itself=True)[0]

    def _pin(self, path: str, why: str) -> None:
        self._choice.wide.setdefault(path, why)
        self._pinned.add(path)

    def _start_from_ranges(self) -> None:
        """Of modules that call no others. Promotion may yet carry fp32 through the rest."""
        trials, layout = self._trials, self._layout
        model = copy_of(trials.model)
        report = simulate(
            lambda: [trials.call(model, call, torch.float32) for call in trials.calls],
            trials.dtype,
            model,
            narrow_casts=False,
            options={},
        )
        trials.report("in fp32, for the range of each op")
        callers = set().union(*(seen.callers for seen in layout.seen.values()))
        limit, misfits = torch.finfo(trials.dtype).max, []
        for site in report.sites:
            op = short(site.op)
            if _C.needs_digits(op):
                self._pin(self._module_at(site.scope), needs_digits(op))
            elif site.headroom < trials.margin_bits:
                share = 2**-site.headroom
                why = f"{op} reaches {share * limit:.6g}, {share:.3g}x the {layout.name} limit"
                misfits.append(Fault(site.scope, why))
        for misfit in (*misfits, *(Fault(one.module, cause_in(one)) for one in report.findings)):
            path = self._module_at(misfit.scope)
            if path not in callers and layout.seen[path].inputs <= layout.most:
                self._choice.wide.setdefault(path, misfit.why)

    def _allow_for_outliers(self) -> None:
        """The layer that makes a transformer's few huge activations depends on the input."""
        layout = self._layout
        alike: dict[object, list[str]] = {}
        for path, module in layout.modules.items():
            shapes = [weight.shape for weight in module.parameters(recurse=False)]
            if any(len(shape) > 1 for shape in shapes):
                name = kind_of(path).rpartition(".")[2]
                alike.setdefault((name, type(module), *shapes), []).append(path)
        for paths in alike.values():
            largest = max(layout.seen[path].outlier for path in paths)
            if largest > layout.most and len(paths) > 1 and self._trials.margin_bits > 0:
                for path in paths:
                    self._choice.wide[path] = f"an output reaches {largest:.6g}; {_OUTLIER}"
                self._pinned.update(paths)
                self._choice.uncast.update(paths)

    def _keep_epsilons(self) -> None:
        """One counts only where the data is zero, which the inputs may not show."""
        for path, seen in self._layout.seen.items():
            if seen.least_number <= self._trials.rounds_to_zero:
                self._pin(
                    path, f"its constant {seen.least_number:g} is zero in {self._layout.name}"
                )

    def _keep_unreached(self) -> None:
        for path in self._layout.unreached:
            self._pin(path, _UNREACHED)
        if paths := self._layout.unreached:
            self._warnings.append(
                "modules that no input reached stay in fp32, and are not verified; "
                f"the first is {paths[0]}"
            )

    def _attempt(self, choice: Choice, purpose: str) -> Trial:
        trial = self._trials.attempt(self._layout.submodules(choice))
        self._trials.report(f"{purpose}: {len(choice.wide)} in fp32, {trial}")
        return trial

    def _is_good(self, trial: Trial) -> bool:
        faulty = trial.threw or (trial.faults and self._heeds_faults)
        return not faulty and trial.off.within(self._tolerance, self._aim)

    def _settle(self) -> None:
        """Mends one trial's faults after another. If that ends short, all is made wide."""
        while not self._is_good(trial := self._attempt(self._choice, "by range")):
            given_fp32: set[str] = set()
            if trial.threw and self._follow_dtypes(given_fp32):
                continue
            faults = {self._module_at(fault.scope): fault for fault in reversed(trial.faults)}
            if not [path for path, fault in faults.items() if self._mend(path, fault, given_fp32)]:
                self._start_from_widest(trial)
                return
        self._current = trial

    def _follow_dtypes(self, given_fp32: set[str]) -> bool:
        """Deals with all of torch's own layers that are given fp32, each of which would throw."""
        layout, choice = self._layout, self._choice
        wide, before = layout.all_wide(choice), (len(choice.wide), len(choice.narrowing))
        model = self._trials.converted(layout.submodules(choice))

        def hook(path: str, module: torch.nn.Module) -> None:
            def enter(_: object, args: Any, kwargs: Any) -> Any:
                if all(x.dtype != torch.float32 for x in tensors_in((args, kwargs))):
                    return None
                given_fp32.add(path)
                if not layout.sizes[path] or not is_stock(module):
                    return None
                if layout.seen[path].inputs > layout.most:
                    self._pin(path, f"it reads values that are too large for {layout.name}")
                elif all(weight.dim() < 2 for weight in module.parameters()):
                    self._pin(path, "it reads values that are in fp32")
                else:
                    choice.narrowing.add(path)
                return cast((args, kwargs), self._trials.dtype)

            def leave(_: object, args: object, outputs: object) -> object:
                stays = path in choice.wide and not layout.output_fits(path)
                return cast(outputs, torch.float32) if stays else outputs

            module.register_forward_pre_hook(enter, with_kwargs=True)
            module.register_forward_hook(leave)

        for path, module in model.named_modules():
            if path not in wide and not isinstance(module, torch.jit.ScriptModule):
                hook(path, module)
        for call in self._trials.calls:
            with contextlib.suppress(Exception):
                self._trials.call(model, call, self._trials.dtype)
        self._trials.report("following the values that are in fp32")
        return before != (len(choice.wide), len(choice.narrowing))

    def _mend(self, path: str, fault: Fault, given_fp32: set[str]) -> bool:
        """Returns whether there was anything left to change."""
        layout, choice = self._layout, self._choice
        fits = layout.seen[path].inputs <= layout.most
        if fault.mismatch and fits and path in given_fp32 - choice.narrowing:
            choice.narrowing.add(path)
            return True
        wide = layout.all_wide(choice)
        if path not in wide:
            choice.wide[path] = fault.why
            return True
        if path and layout.casts_output(path, choice, wide) and not fault.mismatch:
            choice.uncast.add(path)
            return True
        # Its code may take a dtype from the weights of a module below it.
        below = {
            one for one in layout.modules if layout.sizes[one] and path in layout.ancestors(one)
        }
        more = layout.callers(path) - wide.keys() or (
            set() if fault.of_result else below - wide.keys()
        )
        choice.wide.update(dict.fromkeys(more, fault.why))
        return bool(more)

    def _start_from_widest(self, failed: Trial) -> None:
        layout = self._layout
        used = [path for path, seen in layout.seen.items() if seen.called or layout.sizes[path]]
        everything = self._choice.without(set())
        everything.wide = dict.fromkeys(used, f"in {layout.name}, {failed}") | everything.wide
        widest = self._attempt(everything, "everything")
        self._aim = _C.aim_for(self._trials.dtype, self._tolerance, widest.off.error)
        if widest.faults and not widest.threw and self._heeds_faults:
            self._heeds_faults = False
            self._warnings.append(f"even with every module in fp32 there is {widest}")
        if self._is_good(failed):
            self._current = failed
            return
        if not self._is_good(widest):
            if not self._trials.repeats_itself(self._tolerance):
                self._refuse(
                    "two runs in fp32 disagree: the model does not repeat itself, as with dropout "
                    "or sampling; put it in eval mode"
                )
            self._refuse(
                f"with every module in fp32, and only the inputs and results in {layout.name}, "
                f"{widest if widest.threw else widest.off.text()}; "
                f"the tolerance is {100 * self._tolerance:.6g}%"
            )
        self._choice, self._current = everything, widest

    def _prune(self) -> None:
        layout = self._layout
        kinds: dict[object, list[str]] = {}
        for path in layout.modules:
            # Weights that make values beyond the range are needed whatever else is narrow.
            needed = (
                layout.sizes[path]
                and layout.seen[path].outputs > layout.most
                and not any(layout.modules[path].children())
            )
            if path in self._choice.wide and path not in self._pinned and not needed:
                kinds.setdefault((kind_of(path), type(layout.modules[path])), []).append(path)
        # What costs most to keep gets the first claim on the tolerance.
        groups = sorted(
            kinds.values(), key=lambda group: -sum(map(layout.sizes.__getitem__, group))
        )
        costly = sum(layout.sizes[group[0]] > 0 for group in groups)
        for some in (groups[:costly], groups[costly:]):
            self._try_narrow(some, limit=math.inf)
            limit = self._trials.passes + _MOST_PASSES
            for group in some:
                if len(group) > 1 and group[0] in self._choice.wide:
                    self._try_narrow([[path] for path in group], limit, known_to_fail=True)

    def _try_narrow(
        self, groups: list[list[str]], limit: float, known_to_fail: bool = False
    ) -> None:
        """Makes the groups narrow if that is good; else tries each half."""
        if not groups or self._trials.passes >= limit:
            return
        if not known_to_fail:
            rest = self._choice.without({path for group in groups for path in group})
            if self._is_good(trial := self._attempt(rest, "pruning")):
                self._choice, self._current = rest, trial
                return
        if len(groups) > 1:
            first, second = groups[: len(groups) // 2], groups[len(groups) // 2 :]
            self._try_narrow(first, limit)
            all_went = all(group[0] not in self._choice.wide for group in first)
            self._try_narrow(second, limit, all_went)

    def _widen_what_grows(self) -> bool:
        """With the sizes that differ among the inputs. Returns whether anything changed."""
        trials = self._trials
        made = _C.Steps([tensors_of(call) for call in trials.calls], trials.dtype)
        peaks: dict[tuple[str, str], list[float]] = {}
        for tensors in made.steps:
            call = with_tensors(trials.calls[made.source], tensors, trials.dtype)
            try:
                _, report = trials.watched(
                    trials.converted(self._layout.submodules(self._choice)), call
                )
            except Exception as error:
                self._warnings.append(
                    f"another {made.sizes} is not covered, since on a given input that is cut or "
                    f"repeated to fit, the model throws: {cause_of(error)}"
                )
                return False
            for site in report.sites:
                if site.dtype == trials.name and _C.may_grow(site.op):
                    peaks.setdefault((site.scope, site.op), []).append(2**-site.headroom)
        if not made.steps:
            return False
        trials.report("on inputs of growing size")
        growing = {
            self._module_at(scope): op for (scope, op), some in peaks.items() if _C.grows(some)
        }
        faults = [
            Fault(
                path, f"{short(op)} grows with the size of the input", of_result=is_edge(path, op)
            )
            for path, op in growing.items()
        ]
        if [fault for fault in faults if self._mend(fault.scope, fault, set())]:
            return True
        self._covered.append(_C.covered_by_growth(made.sizes))
        return False
