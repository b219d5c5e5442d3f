"""Text from a file that may be compressed, in the encoding that the user names."""

import bz2
import gzip
import itertools
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn

import grpohub as gh
from grpohub_dataset import limits

BYTE_ORDER_MARK = "\ufeff"
OPENERS: dict[str, Callable[..., IO[Any]]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def format_of(path: Path) -> str:
    """The suffix that names a file's format: .jsonl for tasks.jsonl.gz."""
    is_compressed = path.suffix.lower() in OPENERS
    return (path.with_suffix("") if is_compressed else path).suffix.lower()


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    def lines(self) -> Iterator[tuple[int, str]]:
        """Every line with its number and its line end."""
        with self._open("rt") as file:
            for number in itertools.count(1):
                line = file.readline(limits.MAX_LINE_CHARS + 1)
                if not line:
                    return
                if len(line) > limits.MAX_LINE_CHARS:
                    raise gh.UsageError(
                        f"{self.path}, line {number}: over {limits.MAX_LINE_CHARS:,} characters."
                    )
                self._check_decoded(line, number)
                yield number, line.removeprefix(BYTE_ORDER_MARK) if number == 1 else line

    def read(self) -> str:
        with self._open("rt") as file:
            text = file.read()
        self._check_decoded(text, 1)
        return text.removeprefix(BYTE_ORDER_MARK)

    def pieces(self) -> Iterator[str]:
        """The text of `read`, a part at a time."""
        with self._open("rt") as file:
            line = 1
            for number in itertools.count():
                if not (piece := file.read(max(limits.BATCH_BYTES // 16, 2))):
                    return
                self._check_decoded(piece, line)
                line += piece.count("\n")
                yield piece if number else piece.removeprefix(BYTE_ORDER_MARK)

    def check_expanded_size(self) -> None:
        """Refuse a compressed file that expands too far, before any of it is parsed or kept."""
        if self.path.suffix.lower() not in OPENERS:
            return
        size = 0
        lines = 0
        with self._open("rb") as file:
            while chunk := file.read(2**20):
                size += len(chunk)
                lines += max(
                    (chunk.count(end) for end in (b"\n", b"\r") if end in chunk), default=0
                )
                if size > limits.MAX_EXPANDED_BYTES or lines > limits.MAX_ROWS:
                    raise gh.UsageError(
                        f"{self.path} expands to over {limits.MAX_EXPANDED_BYTES:,} bytes or "
                        f"{limits.MAX_ROWS:,} lines; decompress it, or cut it into shards."
                    )

    @contextmanager
    def _open(self, mode: str) -> Iterator[IO[Any]]:
        opener = OPENERS.get(self.path.suffix.lower(), open)
        # Bad bytes get through the decoder as surrogates, so that their line can be named.
        decoding = {"encoding": self.encoding, "errors": "surrogateescape"} if "t" in mode else {}
        try:
            with opener(self.path, mode, **decoding) as file:
                yield file
        except UnicodeError:
            self._refuse_encoding(str(self.path))
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            cause = getattr(error, "strerror", None) or error
            raise gh.UsageError(f"cannot read {self.path}: {cause}.") from error

    def _check_decoded(self, text: str, first_line: int) -> None:
        # UTF-16 can pass for UTF-8, with a NUL beside each letter.
        if first_line == 1 and "\0" in text[:4]:
            self._refuse_encoding(f"{self.path}, line 1")
        try:
            if not text.isascii():
                text.encode()
        except UnicodeEncodeError as error:
            line = first_line + text.count("\n", 0, error.start)
            self._refuse_encoding(f"{self.path}, line {line}")

    def _refuse_encoding(self, place: str) -> NoReturn:
        raise gh.UsageError(
            f"{place}: not {self.encoding.upper()} text; name the file's encoding, as in "
            "--set env.encoding=cp1252 or --set env.encoding=utf-16."
        ) from None
