"""Which submodules of an eager model are in fp32, and the casts at their edges that follow."""

import dataclasses
import re

import torch

from .. import _C
from .profile import Profile


def kind_of(path: str) -> str:
    """The same for a module in each layer."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)


@dataclasses.dataclass
class Choice:
    wide: dict[str, str] = dataclasses.field(default_factory=dict)  # with the reason
    uncast: set[str] = dataclasses.field(default_factory=set)  # wide, and so are their outputs
    narrowing: set[str] = dataclasses.field(default_factory=set)  # narrow, and they are given fp32

    def without(self, paths: set[str]) -> "Choice":
        wide = {path: why for path, why in self.wide.items() if path not in paths}
        return Choice(wide, set(self.uncast), set(self.narrowing))


class Layout:
    def __init__(
        self, model: torch.nn.Module, profile: Profile, dtype: torch.dtype, margin_bits: float
    ) -> None:
        self.modules = dict(model.named_modules())
        self.seen = profile.seen
        self.returning_fp32: set[str] = set()  # by their own code, which no cast may undo
        self.name = "fp16" if dtype == torch.float16 else "bf16"
        self.most = torch.finfo(dtype).max / 2**margin_bits
        self._least = torch.finfo(dtype).tiny * 2**margin_bits
        # For each weight: its size, and the modules that hold or read it, which share a dtype.
        self._weights = [
            (weight.numel(), owners | profile.readers.get(weight, set()))
            for weight, owners in profile.owners.items()
        ]
        self.sizes = dict.fromkeys(self.modules, 0)
        for size, users in self._weights:
            for path in users:
                self.sizes[path] += size
        unread = [
            owners for weight, owners in profile.owners.items() if weight not in profile.readers
        ]
        self.unreached = self._unreached({path for owners in unread for path in owners})

    def _unreached(self, unread: set[str]) -> list[str]:
        """The modules that were not called, and below which no weight was read."""
        read = {path for path, size in self.sizes.items() if size and path not in unread}
        idle = {path for path in self.modules if not self.seen[path].called}
        for path in read | (set(self.modules) - idle):
            idle -= set(self.ancestors(path, and_itself=True))
        holders = {above for path in unread for above in self.ancestors(path, and_itself=True)}
        return [path for path in self.modules if path in idle and path in holders]

    def ancestors(self, path: str, and_itself: bool = False) -> list[str]:
        """The nearest first."""
        parts = path.split(".") if path else []
        paths = (".".join(parts[:end]) for end in range(len(parts) - (not and_itself), -1, -1))
        return [path for path in paths if path in self.modules]

    def output_fits(self, path: str) -> bool:
        return self.seen[path].outputs <= self.most and self.seen[path].faintest >= self._least

    def callers(self, path: str) -> set[str]:
        if self.seen[path].called:
            return self.seen[path].callers
        holders = (torch.nn.ModuleList, torch.nn.ModuleDict)
        above = [one for one in self.ancestors(path) if not isinstance(self.modules[one], holders)]
        return set(above[:1])

    def all_wide(self, choice: Choice) -> dict[str, str]:
        wide, count = dict(choice.wide), -1
        while len(wide) > count:
            count = len(wide)
            for _, users in self._weights:
                if not users.isdisjoint(wide):
                    for path in users:
                        wide.setdefault(path, "it shares a weight with a module in fp32")
        return wide

    def casts_output(self, path: str, choice: Choice, wide: dict[str, str]) -> bool:
        """Of a wide module."""
        stays = path in choice.uncast or not self.output_fits(path)
        fits = not path or not (stays or self.callers(path) & wide.keys())
        return fits and path not in self.returning_fp32

    def submodules(self, choice: Choice) -> list[_C.Plan.Submodule]:
        wide, changes = self.all_wide(choice), []
        for path, module in self.modules.items():
            inputs = outputs = ""
            if path in wide:
                why, inputs = wide[path], "fp32"
                outputs = self.name if self.casts_output(path, choice, wide) else ""
            elif self.callers(path) & wide.keys() and next(module.parameters(), None) is not None:
                why, outputs = "a module in fp32 calls it", "fp32"
                inputs = (
                    self.name if self.seen[path].inputs <= self.most or self.sizes[path] else ""
                )
            elif path in choice.narrowing:
                why, inputs = f"it is given fp32, which fits {self.name}", self.name
            else:
                why = ""
            if not path and not why and any(not self.casts_output(p, choice, wide) for p in wide):
                why = f"the model returns {self.name}"
            if not path and why and path not in self.returning_fp32:
                outputs = self.name
            if isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                inputs = outputs = ""
            if why:
                changes.append(_C.Plan.Submodule(path, path in wide, inputs, outputs, why))
        return changes

    def narrow_share(self, choice: Choice) -> float | None:
        wide = self.all_wide(choice)
        whole = sum(size for size, _ in self._weights)
        narrow = sum(size for size, users in self._weights if users.isdisjoint(wide))
        return narrow / whole if whole else None
