"""What a new process loads and when, and where compiled kernels are kept."""

import shutil
from pathlib import Path

import pytest

import knn_xp as kx

HEAVY = {"sklearn", "scipy", "pandas", "numba", "cupy", "torch", "jax", "dask", "matplotlib", "pyarrow"}
PRINT_HEAVY = f"import sys; print(sorted({HEAVY} & set(sys.modules)))"
TINY_COMPILED_SEARCH = """
import knn_xp as kx
index = kx.Index([[0.0], [3.0], [1.0]], engine="compiled", expected_queries=1)
print(index.search([[0.9]], 2).indices.tolist(), "compiled engine" in index.plan, kx.__file__)
"""


@pytest.mark.parametrize("module", ["knn_xp", "knn_xp.cli"])
def test_importing_loads_no_heavy_library(run_python, module):
    assert run_python(f"import {module}; {PRINT_HEAVY}") == "[]"


def test_a_one_off_small_job_loads_no_heavy_library(run_python):
    code = f"""
        import numpy as np
        import knn_xp as kx

        X = np.random.default_rng(0).integers(2, size=(2880, 1024), dtype=np.uint8)
        X, queries, y, _ = kx.train_test_split(X, np.arange(2880) % 10, test_size=946)
        kx.classify(X, y, queries, 3)
        {PRINT_HEAVY}
    """
    assert run_python(code) == "[]"


def test_the_portable_engine_never_loads_numba(run_python):
    code = f"""
        import numpy as np
        import knn_xp as kx

        for _ in range(100):
            kx.kneighbors(np.eye(50), engine="portable")
        {PRINT_HEAVY}
    """
    assert run_python(code) == "[]"


def test_a_loop_of_small_jobs_gets_the_kernels(run_python):
    code = """
        import numpy as np
        import knn_xp as kx

        X = np.random.default_rng(0).standard_normal((3000, 50), np.float32)
        index = kx.Index(X)
        for query in X[:50]:
            index.search(query)
            print(index.plan)
    """
    first, *_, last = run_python(code).splitlines()
    assert "portable engine" in first
    assert "compiled engine" in last


def test_a_large_job_gets_the_kernels_at_once(run_python):
    code = """
        import numpy as np
        import knn_xp as kx

        X = np.random.default_rng(0).standard_normal((3000, 50), np.float32)
        print(kx.Index(X, expected_queries=10**7).plan)
    """
    assert "compiled engine" in run_python(code)


def test_a_second_process_finds_the_kernels_on_disk(run_python):
    run_python(TINY_COMPILED_SEARCH)
    log = run_python(TINY_COMPILED_SEARCH, NUMBA_DEBUG_CACHE="1")
    assert "data loaded" in log
    assert "data saved" not in log


def test_an_install_with_nowhere_to_cache_kernels_still_works(run_python, tmp_path):
    # Permissions do not bind the superuser, but nobody can make a folder where a file is in the way.
    install, blocked = tmp_path / "install", tmp_path / "blocked"
    shutil.copytree(
        Path(kx.__file__).parent, install / "knn_xp", ignore=shutil.ignore_patterns("__pycache__")
    )
    for package in install.rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    blocked.touch()
    homes = dict.fromkeys(
        ["HOME", "XDG_CACHE_HOME", "LOCALAPPDATA", "NUMBA_CACHE_DIR"], str(blocked / "cache")
    )
    output = run_python(TINY_COMPILED_SEARCH, PYTHONPATH=str(install), **homes)
    assert output == f"[[2, 0]] True {install / 'knn_xp' / '__init__.py'}"


def test_every_public_name_is_listed_and_loads():
    assert set(kx.__all__) <= set(dir(kx))
    assert all(callable(getattr(kx, name)) for name in kx.__all__)
    with pytest.raises(AttributeError, match="kneighbours"):
        kx.kneighbours  # noqa: B018
