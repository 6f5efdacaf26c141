"""Writing a file so that it is either complete or as it was."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from typing import IO


@contextlib.contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a binary stream whose content replaces ``path`` when the block ends without an exception.

    A file that is replaced keeps its permissions, and a link to it stays a link. Pipes and devices cannot be
    replaced, so they are written directly.
    """
    exists = os.path.exists(path)
    if exists and not os.path.isfile(path):
        with open(path, "wb") as stream:
            yield stream
        return
    if exists and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".knn-xp-{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as stream:
            if exists:
                shutil.copymode(target, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.remove(draft)
        if isinstance(error, OSError) and error.filename == draft:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
