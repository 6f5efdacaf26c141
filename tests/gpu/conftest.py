"""These tests run on a GPU where there is one, and otherwise on a stand-in for CuPy.

With ``cupy`` in ``KNN_XP_REQUIRE`` a missing GPU fails them, and with ``c++`` a missing C++ compiler does.
"""

import importlib
import os
import shutil
import sys

import pytest

from knn_xp.dispatch import gpu_count
from tests.gpu import standin


def missing(requirement, reason):
    """Skip the test, or fail it if ``KNN_XP_REQUIRE`` names what is missing."""
    required = requirement in os.environ.get("KNN_XP_REQUIRE", "").split(",")
    (pytest.fail if required else pytest.skip)(reason)


@pytest.fixture
def cupy(monkeypatch):
    if not gpu_count():
        if "cupy" in os.environ.get("KNN_XP_REQUIRE", "").split(","):
            pytest.fail("CuPy finds no GPU")
        for name, module in standin.modules().items():
            monkeypatch.setitem(sys.modules, name, module)
    return importlib.import_module("cupy")


@pytest.fixture
def simulated(cupy):
    return cupy is standin.modules()["cupy"]


@pytest.fixture
def kernels(cupy, simulated):
    """CuPy, where it can run the kernels."""
    if simulated and not shutil.which(standin.kernels.COMPILER[0]):
        missing("c++", "running the kernels without a GPU needs g++, or a compiler named by CXX")
    return cupy


@pytest.fixture
def gpu(request, cupy, engine):
    """CuPy, once for each engine."""
    return request.getfixturevalue("kernels") if engine == "compiled" else cupy
