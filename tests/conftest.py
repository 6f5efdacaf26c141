"""Fixtures that run each test on every backend and engine.

A backend that is not installed is skipped, unless ``KNN_XP_REQUIRE`` names it (as in ``torch,jax,cupy``).
"""

import importlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import numba
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import knn_xp as kx
from knn_xp.kernels.cpu.jit import Steady
from tests.samples import always_planned

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

BACKENDS = ["numpy", "strict", "strict:device1", "strict:no_float64", "strict:no_x64", "torch", "jax", "cupy"]
BACKENDS += ["torch:cuda", "jax:gpu"]


class Backend:
    """An array library on one device. ``exact`` is false where results come back in float32."""

    def __init__(self, name):
        self.name = name
        self.library, _, device = name.partition(":")
        self.module = importlib.import_module(
            {"strict": "array_api_strict", "jax": "jax.numpy"}.get(self.library, self.library)
        )
        self.device = None
        if self.library == "strict" and device:
            self.device = self.module.Device(device)
        elif self.library == "torch":
            self.device = device or "cpu"
        elif self.library == "jax":
            self.device = importlib.import_module("jax").devices(device or "cpu")[0]
        self.exact = self.library != "jax" and not device.startswith("no_")
        self.asarray([0.0])

    def asarray(self, values):
        """Put values on this backend, or skip the test if it cannot hold them exactly."""
        values = np.asarray(values)
        if self.library == "numpy":
            return values
        dtype = values.dtype
        if (dtype.itemsize == 8 and not self.exact) or (dtype == np.float16 and self.library == "strict"):
            dtype = np.dtype(dtype.kind + "4")
        with np.errstate(all="ignore"):
            held = np.array(values, dtype=dtype, order="C")
        if not np.array_equal(held, values, equal_nan=True):
            pytest.skip(f"{self.name} cannot hold these {values.dtype} values")
        return self.module.asarray(held, **({} if self.device is None else {"device": self.device}))

    def host(self, array):
        if isinstance(array, np.ndarray | np.generic) or self.library == "jax":
            return np.asarray(array)
        if self.library == "strict":
            return np.from_dlpack(array.to_device(self.module.Device("CPU_DEVICE")))
        return array.get() if self.library == "cupy" else array.cpu().numpy()

    def rounded(self, distances):
        """Return float64 distances as this backend would deliver them."""
        return np.asarray(distances, np.float64 if self.exact else np.float32)


class Searcher:
    """The public search on one backend and engine, with NumPy arrays going in and coming out."""

    def __init__(self, xp, engine):
        self.xp, self.engine = xp, engine

    def put(self, values):
        return None if values is None else self.xp.asarray(values)

    def fetch(self, answers):
        return type(answers)(*map(self.xp.host, answers))

    def kneighbors(self, X, queries, k, **options):
        return self.fetch(kx.kneighbors(self.put(X), self.put(queries), k, engine=self.engine, **options))

    def classify(self, X, y, queries, k, **options):
        labels = kx.classify(self.put(X), y, self.put(queries), k, engine=self.engine, **options)
        return labels if isinstance(labels, str) else self.xp.host(labels)

    def index(self, X, **options):
        """Return an index that expects enough queries to repay any preparation, however few its rows."""
        return always_planned(kx.Index(self.put(X), engine=self.engine, expected_queries=10**7, **options))

    def search(self, index, queries, k):
        return self.fetch(index.search(self.put(queries), k))


@pytest.fixture(scope="session", autouse=True)
def steady_kernels_get_the_same_types_in_every_call():
    call, types = Steady.__call__, {}

    def checked(kernel, *arguments):
        given = numba.typeof(arguments)
        assert types.setdefault(kernel, given) == given
        return call(kernel, *arguments)

    with mock.patch.object(Steady, "__call__", checked):
        yield


@pytest.fixture(scope="session", params=BACKENDS)
def xp(request):
    try:
        return Backend(request.param)
    except (ImportError, RuntimeError, AssertionError, ValueError) as error:
        if request.param in os.environ.get("KNN_XP_REQUIRE", "").split(","):
            raise
        pytest.skip(f"{request.param} is not available: {error}")


@pytest.fixture(params=["portable", "compiled"])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def data_folder():
    if not os.environ.get("KNN_XP_DATA"):
        pytest.skip("set KNN_XP_DATA to the folder of real data sets")
    return Path(os.environ["KNN_XP_DATA"])


@pytest.fixture
def knn(xp, engine):
    """The search on every backend and engine."""
    return Searcher(xp, engine)


@pytest.fixture
def numpy_knn(engine):
    """The search on NumPy alone, in both engines."""
    return Searcher(Backend("numpy"), engine)


@pytest.fixture
def run_python(tmp_path):
    """Run code in a new process in an empty folder, with extra environment variables. Return its output."""

    def run(code, **variables):
        folder = tmp_path / "working folder"
        folder.mkdir(exist_ok=True)
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(code)],
            cwd=folder,
            env=os.environ | {"PYTHONUTF8": "1"} | variables,
            capture_output=True,
            encoding="utf-8",
            timeout=600,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
