"""Files and folders, on disk or inside a zip archive, and the limits on their size."""

from __future__ import annotations

import gzip
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, cast

MAX_ITEM_BYTES = 256 * 2**20  # one image, one digit matrix or one row of an array
MAX_LOADED_BYTES = 64 * 2**30  # a data set that is held in memory whole
_MAX_DEFLATE_RATIO = 1032  # two bits of a deflate stream stand for at most 258 bytes
_DAMAGE = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, NotImplementedError, UnicodeError)
_SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "icon\r", "@eadir"}


@dataclass(frozen=True)
class Source:
    """A file or a folder. Inside an archive, `member` is its name there."""

    path: str
    archive: zipfile.ZipFile | None = None
    member: str = ""

    def __str__(self) -> str:
        return self.path

    @property
    def name(self) -> str:
        """The last part of the path."""
        return os.path.basename(self.path)

    @property
    def gzipped(self) -> bool:
        """Whether the name ends in ``.gz``."""
        return self.path.lower().endswith(".gz")

    @property
    def suffix(self) -> str:
        """The extension in lower case, leaving ``.gz`` aside."""
        return os.path.splitext(self.name.lower().removesuffix(".gz"))[1]

    def is_file(self) -> bool:
        """Whether there is a regular file of this name."""
        return self.member in self.archive.NameToInfo if self.archive else os.path.isfile(self.path)

    def child(self, name: str) -> Source:
        """The file `name` in this folder."""
        return Source(os.path.join(self.path, name), self.archive, self._prefix + name)

    def sibling(self, name: str) -> Source:
        """The file `name` beside this one."""
        member = str(PurePosixPath(self.member).parent / name)
        return Source(os.path.join(os.path.dirname(self.path), name), self.archive, member)

    def files(self) -> list[str]:
        """The sorted names of all files below this folder, without hidden and system files."""
        if not self.archive:
            return sorted(_walk(self.path, ""))
        prefix = self._prefix
        names = (name[len(prefix) :] for name in self.archive.namelist() if name.startswith(prefix))
        return sorted(name for name in names if not any(map(_is_stray, name.split("/"))))

    def size(self) -> int:
        """The file's length in bytes, before any gunzipping."""
        return self.archive.getinfo(self.member).file_size if self.archive else os.path.getsize(self.path)

    def capacity(self) -> int:
        """The most bytes that reading can yield, to check a header's claims against."""
        return self.size() * (_MAX_DEFLATE_RATIO if self.gzipped else 1)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file, decompressing it if it is gzipped."""
        with self.archive.open(self.member) if self.archive else open(self.path, "rb") as stream:
            if self.gzipped:
                with gzip.open(stream) as unpacked:
                    yield cast(IO[bytes], unpacked)
            else:
                yield stream

    def head(self, size: int) -> bytes:
        """The first `size` bytes."""
        with self.open() as stream:
            return stream.read(size)

    def read_item(self, name: str) -> bytes:
        """The bytes of the image or digit file `name` in this folder."""
        if self.archive:
            entry = self.archive.getinfo(self._prefix + name)
            self._check_item(name, entry.file_size)
            with self.archive.open(entry) as stream:
                return stream.read(entry.file_size)
        # A file object would cost more than everything else that is done with a digit file.
        descriptor = os.open(f"{self.path or '.'}/{name}", os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            content = os.read(descriptor, 2**16)
            if len(content) == 2**16:
                size = os.fstat(descriptor).st_size
                self._check_item(name, size)
                content += os.read(descriptor, size)
            return content
        finally:
            os.close(descriptor)

    def _check_item(self, name: str, size: int) -> None:
        if size > MAX_ITEM_BYTES:
            raise ValueError(
                f"{self.child(name)}: {size:,} bytes is over the limit of {MAX_ITEM_BYTES:,} for one image"
            )

    @property
    def _prefix(self) -> str:
        return "" if self.member in ("", ".") else self.member + "/"


def file_on_disk(path: str | os.PathLike[str]) -> Path:
    """Return `path`, or the archive that it points into."""
    given = Path(path)
    return next((parent for parent in given.parents if parent.is_file()), given)


@contextmanager
def open_source(path: str | os.PathLike[str]) -> Iterator[Source]:
    """Find `path`, which may lead into a zip archive, as ``digits.zip/testDigits`` does.

    Damage that shows while it is being read becomes a ValueError.
    """
    try:
        with _find(path) as source:
            yield source
    except _DAMAGE as error:
        raise ValueError(f"{path}: the file is damaged or cut off ({error})") from None


@contextmanager
def _find(path: str | os.PathLike[str]) -> Iterator[Source]:
    given, outer = Path(path), file_on_disk(path)
    if not os.fspath(path):  # as from an unset shell variable; Path would make it the working folder
        raise FileNotFoundError("the name of the input is empty; give a file or a folder")
    if not outer.exists():
        raise FileNotFoundError(f"{given}: no such file or folder")
    if not outer.is_file() and not outer.is_dir():
        raise ValueError(f"{given}: a pipe or device cannot be read twice; save the data to a file first")
    if outer.is_dir() or (outer == given and outer.suffix.lower() not in (".zip", ".npz")):
        yield Source(str(given))
        return
    size = outer.stat().st_size
    with zipfile.ZipFile(outer) as archive:
        for entry in archive.infolist():
            if not 0 <= entry.header_offset < size:
                raise zipfile.BadZipFile("its directory points outside the file")
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or entry.flag_bits & 1:
                raise ValueError(f"{outer}: encrypted, or compressed in an unusual way; unpack it first")
        claimed = sum(entry.file_size for entry in archive.infolist())
        if claimed > size * _MAX_DEFLATE_RATIO:
            raise ValueError(f"{outer}: claims to hold {claimed:,} bytes, more than a zip of its size can")
        yield Source(str(given), archive, given.relative_to(outer).as_posix())


def _is_stray(name: str) -> bool:
    return not name or name.startswith((".", "~$")) or name.endswith("~") or name.lower() in _SYSTEM_NAMES


def _walk(folder: str, prefix: str) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_stray(entry.name):
                continue
            if entry.is_dir():
                yield from _walk(entry.path, f"{prefix}{entry.name}/")
            elif entry.is_file() or entry.is_symlink():  # a broken link must be reported, not skipped
                yield prefix + entry.name
