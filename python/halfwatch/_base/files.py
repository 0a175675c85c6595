"""Writing a file so that an older one stays until the new one is whole."""

import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .. import _C


@dataclasses.dataclass
class Stage:
    path: Path  # to write to
    target: Path

    def keep(self) -> None:
        """Moves the file into place, after any that were written beside it.

        Each gets the permissions of the file that it replaces, or else those of the old target.
        """
        for file in sorted(self.path.parent.iterdir(), key=lambda file: file == self.path):
            place = self.target if file == self.path else self.target.with_name(file.name)
            if old := next(filter(Path.exists, (place, self.target)), None):
                shutil.copymode(old, file)
            file.replace(place)


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Stage]:
    if path.is_dir():
        raise _C.Error(f"{path} is a folder")
    target = path.resolve()
    try:
        folder = tempfile.TemporaryDirectory(dir=target.parent, prefix=".halfwatch")
    except OSError as error:
        raise _C.Error(f"{path}: cannot write there: {error.strerror}") from None
    with folder:
        yield Stage(Path(folder.name, path.name), target)
