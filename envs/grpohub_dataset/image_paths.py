"""Finding the picture that a row names by its path."""

import contextlib
import os
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from grpohub_dataset.media import IMAGE_BYTES, LONGEST_FILE_NAME
from grpohub_dataset.side_effects import note_other_file


@dataclass(frozen=True)
class DataFolder:
    """The folder that a row's paths start from.

    A downloaded dataset must not put the user's other pictures into a run, its report or a judge's
    request. So its paths stay within this folder, and what the links in it lead to.
    """

    path: Path
    caches: tuple[Path, ...] = ()
    """Further folders, into which `datasets` has put a hub dataset's files."""
    is_trusted: bool = False
    """Whether the user's own code gave the paths, which may then lead anywhere."""

    def find(self, name: str) -> Path:
        """The file, or else a ValueError that says why it cannot be read."""
        if "://" in name.removeprefix("file://"):
            raise ValueError(
                f"the picture {name[:200]!r} is a URL, and none is fetched; download the pictures "
                "and give their paths"
            )
        note_other_file()
        # macOS may write an accented letter in either form, and Linux tells the two apart.
        spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
        files = list(map(self._absolute, dict.fromkeys(spellings)))
        # Unlike `Path.is_file`, this does not raise on a name that is too long.
        found = next(filter(os.path.isfile, files), None)
        file = found or files[0]
        if not self._holds(file):
            raise ValueError(
                f"the picture {name[:200]!r} is outside the data's folder, {self._root}. To allow "
                f"it, put a link to the pictures' folder there: ln -s {file.parent} {self._root}"
            )
        if found is None:
            advice = "; download the whole dataset, and give its folder" if self.caches else ""
            raise ValueError(
                f"the picture {name[:200]!r} is missing: no file {file!s:.400}{advice}"
            )
        return file

    def has_image(self, name: str) -> bool:
        """Whether this text is the path of a file that starts as a picture does."""
        if len(name) < LONGEST_FILE_NAME:
            with contextlib.suppress(ValueError, OSError), self.find(name).open("rb") as file:
                return bool(IMAGE_BYTES.match(file.read(16)))
        return False

    def _absolute(self, name: str) -> Path:
        name = name.removeprefix("file://").replace("\\", "/")
        if self.is_trusted:
            return self._root / os.path.expanduser(name)  # noqa: PTH111  That of Path can raise.
        return Path(os.path.normpath(self._root / name))

    def _holds(self, file: Path) -> bool:
        if self.is_trusted or file.is_relative_to(self._root):
            return True
        real = Path(os.path.realpath(file.parent), file.name)
        return any(map(real.is_relative_to, self._allowed))

    @cached_property
    def _root(self) -> Path:
        return self.path.resolve()

    @cached_property
    def _allowed(self) -> list[Path]:
        links = filter(Path.is_symlink, self._root.glob("*"))
        return [Path(os.path.realpath(path)) for path in (self._root, *self.caches, *links)]


class SourceRow(NamedTuple):
    place: str
    values: dict[str, Any]
    folder: DataFolder
