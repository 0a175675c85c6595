"""Changes to other modules that last only while a watch needs them."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from .frames import not_compiled

_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Patch:
    """Installed by its first user, and undone after its last.

    An interrupt or a finalizer may come between any two lines, so each step can be taken twice, and
    is on the list to be undone before it is taken. A user whose `enter` raises must still leave.
    """

    def __init__(self, install: Callable[["Patch"], None]) -> None:
        self._install = install
        self._installed = False
        self._users: set[object] = set()
        self.undo: list[Callable[[], object]] = []
        self._wrapped: dict[tuple[int, str], tuple[Any, Any, Callable[[], None]]] = {}

    def enter(self, user: object) -> None:
        with _lock:
            self._users.add(user)
            if not self._installed:
                self._install(self)
                self._installed = True

    def leave(self, user: object) -> None:
        with _lock:
            self._users.discard(user)
            if not self._users:
                self._installed = False
            undo = self.undo
            while undo and not self._users:
                undo[-1]()
                del undo[-1:]

    def include(self, other: "Patch") -> None:
        """Keeps `other` installed from now on, for as long as this one is."""
        with _lock:
            if self._users and not (other._installed and self in other._users):
                self.undo.append(functools.partial(other.leave, self))
                other.enter(self)

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Callable[..., Any]]) -> None:
        found = getattr(owner, name)
        known = self._wrapped.get((id(owner), name))
        if known is None or (found is not known[0] and found is not known[1]):
            ours = functools.update_wrapper(not_compiled(wrapper(found)), found)

            inherited = name not in vars(owner)

            def restore() -> None:
                if getattr(owner, name) is ours:
                    delattr(owner, name) if inherited else setattr(owner, name, found)

            known = self._wrapped[id(owner), name] = (found, ours, restore)
        self.undo.append(known[2])
        setattr(owner, name, known[1])
