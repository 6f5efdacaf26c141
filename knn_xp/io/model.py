"""The model file: one ``.npz`` of plain arrays and JSON, as ``docs/model-file.md`` specifies.

Every later release must read these files. Raise ``VERSION`` for anything that an older reader would get
wrong by ignoring it, and keep reading the earlier versions.
"""

import json
import math
import os
import zipfile
from typing import IO, Any

import numpy as np

from knn_xp.io.atomic import write_atomically
from knn_xp.io.npy import open_npy
from knn_xp.io.source import Source
from knn_xp.saved import SavedModel
from knn_xp.scaling import Scaling

__all__ = ["SavedModel", "read_model", "write_model"]

FORMAT = "knn_xp model"
VERSION = 1

_SETTINGS = ("kind", "k", "radius", "metric", "p", "metric_params", "weights", "ties", "class_weight")
_SETTINGS_AND_NOTES = (*_SETTINGS, "parameters", "feature_names", "extras")
# JSON has no infinity, so these hold the text "inf" instead.
_MAY_BE_INFINITE = ("radius", "p")


def write_model(model: SavedModel, path: str | os.PathLike[str]) -> None:
    """Write ``model`` to exactly ``path``, replacing any file there only once the new one is complete."""
    header = {"format": FORMAT, "version": VERSION, "scale": model.scaling.method}
    header |= {name: getattr(model, name) for name in _SETTINGS_AND_NOTES}
    header |= {name: "inf" for name in _MAY_BE_INFINITE if getattr(model, name) == math.inf}
    members: dict[str, Any] = {
        "model": header,
        "rows": model.rows,
        "targets": model.targets,
        "sample_weight": model.sample_weight,
        "offset": model.scaling.offset,
        "spread": model.scaling.spread,
        "row_names": model.row_names,
    }
    members = {name: value for name, value in members.items() if value is not None}
    header["members"] = list(members)
    with write_atomically(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, value in members.items():
            is_array = isinstance(value, np.ndarray) and value.dtype != object
            # A bare ZipInfo has a fixed date, so equal models give equal files.
            entry = zipfile.ZipInfo(name + (".npy" if is_array else ".json"))
            with archive.open(entry, "w", force_zip64=True) as member:
                if is_array:
                    np.lib.format.write_array(member, value, allow_pickle=False)
                else:
                    member.write(json.dumps(value, allow_nan=False, default=_plain).encode())


def read_model(path: str | os.PathLike[str]) -> SavedModel:
    """Read and check a model file. Nothing in it is run or unpickled.

    Raises
    ------
    ValueError
        If the file is not a model, is damaged, or was written in a newer format.
    """
    name = os.fspath(path)
    with open(path, "rb") as stream:
        try:
            return _read(stream)
        except _Unreadable as error:
            raise ValueError(f"{name}: {error}") from None
        except (zipfile.BadZipFile, EOFError, OSError, ValueError, TypeError, RuntimeError) as error:
            raise ValueError(
                f"{name}: the model file is cut off or damaged; copy or fit it again. {error}"
            ) from None


class _Unreadable(Exception):
    """The file may be sound, but is not one that this release reads."""


def _read(stream: IO[bytes]) -> SavedModel:
    foreign = _Unreadable("not a knn_xp model; make one with `knn-xp fit` or knn_xp.save")
    if stream.read(2) != b"PK":
        raise foreign
    size = stream.seek(0, os.SEEK_END)
    with zipfile.ZipFile(stream) as archive:
        if "model.json" not in archive.namelist():
            raise foreign
        header = _member(archive, "model", size)
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise foreign
        version = header.get("version")
        if type(version) is not int or version < 1:
            raise ValueError(f"Its version is {version!r:.40}.")
        if version > VERSION:
            raise _Unreadable(
                f"the model has format version {version}, but this release reads up to {VERSION}; "
                "upgrade knn_xp"
            )
        if missing := {"scale", "members", *_SETTINGS_AND_NOTES} - set(header):
            raise ValueError(f"model.json lacks {', '.join(sorted(missing))}.")

        def member(name: str) -> Any:
            # Going by the header's list stops a damaged name from passing for a member that was never there.
            return _member(archive, name, size) if name in header["members"] else None

        settings = {name: header[name] for name in _SETTINGS_AND_NOTES}
        settings |= {name: math.inf for name in _MAY_BE_INFINITE if header[name] == "inf"}
        targets = member("targets")
        return SavedModel(
            rows=member("rows"),
            targets=np.array(targets, dtype=object) if isinstance(targets, list) else targets,
            sample_weight=member("sample_weight"),
            scaling=Scaling(header["scale"], member("offset"), member("spread")),
            row_names=member("row_names"),
            **settings,
        )


def _member(archive: zipfile.ZipFile, name: str, file_size: int) -> Any:
    entry = archive.NameToInfo.get(name + ".npy") or archive.NameToInfo.get(name + ".json")
    if entry is None:
        raise ValueError(f"It has no member {name!r}.")
    # Nothing is compressed, so a small file cannot ask for a lot of memory.
    if entry.compress_type != zipfile.ZIP_STORED or not entry.compress_size == entry.file_size <= file_size:
        raise ValueError(f"{entry.filename} is compressed, or claims to be larger than the file.")
    if entry.filename.endswith(".json"):
        return json.loads(archive.read(entry))
    return open_npy(Source(entry.filename, archive, entry.filename)).load()


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"A model file holds only numbers and text, not {value!r:.60}. Use pickle or joblib.")
