"""Threads, forks and Ctrl-C, none of which may change an answer or leave a global setting changed."""

import importlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import knn_xp as kx
from knn_xp.resources import run, single_threaded_blas, thread_count
from tests import oracle
from tests.samples import expected, sample

THREAD_VARIABLES = ["OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"]


def blas_threads():
    """Return the lowest limit of any BLAS that is loaded."""
    return min(
        (library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"), default=0
    )


def on_a_passing_thread(function, *arguments):
    """Change BLAS's limit without owning it: threadpoolctl ignores other threads while its setter lives."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@pytest.fixture
def three_blas_threads():
    """Set a limit that is not the one that searches use, and require it to survive."""
    # Numba loads SciPy's BLAS, which would otherwise miss the limit.
    importlib.import_module("scipy.linalg")
    limit = on_a_passing_thread(threadpool_limits, 3, "blas")
    try:
        if blas_threads() != 3:
            pytest.skip("this BLAS has no process-wide thread limit")
        yield
        assert blas_threads() == 3
    finally:
        on_a_passing_thread(limit.restore_original_limits)


@pytest.mark.usefixtures("three_blas_threads")
@pytest.mark.parametrize("name", ["pixels", "gaussian", "repeated"])
@pytest.mark.parametrize(
    "options", [{"expected_queries": 10**7}, {"expected_queries": 0, "copy": False}], ids=str
)
def test_threads_share_an_index_even_while_it_replans(engine, name, options):
    X, queries = sample(name)
    index, answer = kx.Index(X, engine=engine, n_jobs=2, **options), expected(name, 150)

    def search(job):
        count, k = job
        chosen = np.arange(count) % len(queries)
        oracle.assert_matches(index.search(queries[chosen], k), [values[chosen, :k] for values in answer])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(search, [(300, 1), (1, 5), (24, 150), (300, 5), (3, 40), (100, 2)] * 2))


@pytest.mark.usefixtures("three_blas_threads")
def test_blas_is_restored_when_the_last_of_two_overlapping_threads_leaves():
    first, second = single_threaded_blas(), single_threaded_blas()
    with ThreadPoolExecutor(1) as other:
        with first:
            other.submit(second.__enter__).result()
        assert other.submit(blas_threads).result() == 1
        other.submit(second.__exit__, None, None, None).result()


@pytest.mark.usefixtures("three_blas_threads")
def test_a_failed_search_restores_blas(engine):
    X = sample("low rank")[0].copy()
    X[-1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        kx.kneighbors(X, X[:1000], engine=engine)


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_numpy_error_settings_are_neither_tripped_nor_changed(numpy_knn, n_jobs):
    X = sample("heavy tails")[0].astype(np.float64) * 1e-170
    with np.errstate(all="raise"):
        labels = numpy_knn.classify(X, range(len(X)), X[:200], 3, weights="distance", n_jobs=n_jobs)
        assert set(np.geterr().values()) == {"raise"}
    assert labels.tolist() == list(range(200))


def test_a_first_search_changes_no_global_setting(run_python, engine):
    code = f"""
        import os, pickle, random, sys
        import numba, numpy as np, scipy.linalg, threadpoolctl

        def settings():
            return {{
                "environment": dict(os.environ),
                "NumPy": (np.geterr(), np.get_printoptions(), np.getbufsize()),
                "random": pickle.dumps((random.getstate(), np.random.get_state())),
                "Numba": [repr(item) for item in vars(numba.config).items() if item[0].isupper()],
                "threads": sorted(map(repr, threadpoolctl.threadpool_info())),
                "interpreter": (sys.getswitchinterval(), sys.getrecursionlimit()),
                "subnormals": sys.float_info.min / len(X),
            }}

        X = np.random.default_rng(0).standard_normal((3000, 50), np.float32)
        before = settings()
        import knn_xp as kx
        kx.kneighbors(X, engine={engine!r})
        print([name for name, value in settings().items() if value != before[name]])
    """
    assert run_python(code) == "[]"


def test_blas_is_limited_though_another_thread_set_it_last(run_python):
    """A fork can hang while OpenBLAS runs on several threads."""
    code = """
        import threading, numpy, threadpoolctl
        from knn_xp.resources import single_threaded_blas

        def show():
            print(max(library["num_threads"] for library in threadpoolctl.threadpool_info()))

        def search():
            with single_threaded_blas():
                show()

        threadpoolctl.threadpool_limits(3)
        thread = threading.Thread(target=search)
        thread.start(), thread.join(), show()
    """
    assert run_python(code).split() == ["1", "3"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_search(run_python, engine):
    code = f"""
        import os, signal, threading
        import numpy as np, scipy.linalg, threadpoolctl
        import knn_xp as kx

        def limits():
            return [library["num_threads"] for library in threadpoolctl.threadpool_info()]

        threadpoolctl.threadpool_limits(3)
        X = np.random.default_rng(0).standard_normal((3000, 50), np.float32)
        index = kx.Index(X, engine={engine!r}, n_jobs=3)
        answer, before, done = index.search(X[:600]).indices, limits(), threading.Event()

        def fork():
            if not (child := os.fork()):
                signal.alarm(120)
                fresh = kx.kneighbors(X, X[:600], engine={engine!r}, n_jobs=3)
                same = (index.search(X[:600]).indices == answer).all() and (fresh.indices == answer).all()
                os._exit(0 if same and limits() == before else 1)
            return os.waitpid(child, 0)[1]

        def keep_searching():
            while not done.is_set():
                index.search(X[:600])

        signal.alarm(180)  # A hang fails the test.
        statuses = [fork()]
        threading.Thread(target=keep_searching).start()
        statuses += [fork() for _ in range(3)]
        done.set()
        print(statuses)
    """
    assert run_python(code) == "[0, 0, 0, 0]"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    "paused", ["numba.core.caching.Cache.load_overload", "knn_xp.search.survey._spread_sample"]
)
def test_a_child_forked_while_a_thread_loads_kernels_or_plans_can_search(run_python, paused):
    code = f"""
        import os, pkgutil, signal, threading, time
        from unittest import mock
        import numpy as np
        import knn_xp as kx

        X = np.random.default_rng(0).standard_normal((3000, 50), np.float32)
        original, entered = pkgutil.resolve_name({paused!r}), threading.Event()

        def pausing(*values):
            if not entered.is_set():
                entered.set()
                time.sleep(0.5)
            return original(*values)

        def search():
            return kx.kneighbors(X, X, engine="compiled").indices[:, 0]

        mock.patch({paused!r}, pausing).start()
        threading.Thread(target=search).start()
        entered.wait()
        if not (child := os.fork()):
            signal.alarm(120)
            os._exit(0 if (search() == np.arange(len(X))).all() else 1)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code) == "0"


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
@pytest.mark.usefixtures("three_blas_threads")
@pytest.mark.parametrize("metric", ["euclidean", "chebyshev"])
def test_ctrl_c_stops_a_long_search_and_leaves_the_index_usable(engine, metric):
    # Left alone, this search takes minutes.
    X = np.random.default_rng(0).standard_normal((100_000, 96), np.float32)
    queries = np.broadcast_to(-X[0], (2_000_000, 96))
    index = kx.Index(X, metric=metric, engine=engine, n_jobs=2, expected_queries=len(queries))
    answer = index.search(queries[:1])
    pressed = []

    def press():
        pressed.append(time.process_time())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # A shell's background jobs start with the signal ignored.
    handler, timer = signal.signal(signal.SIGINT, signal.default_int_handler), threading.Timer(0.7, press)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            index.search(queries)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    # Processor time, unlike the clock, does not depend on how busy the machine is.
    assert time.process_time() - pressed[0] < 5
    oracle.assert_identical(index.search(queries[:1]), answer)


def test_an_error_on_any_thread_reaches_the_caller_and_drops_the_waiting_tasks():
    started, failed = [], threading.Event()

    def task(number):
        started.append(number)
        if threading.current_thread() is not threading.main_thread():
            failed.set()
            raise ZeroDivisionError
        failed.wait(60)
        time.sleep(0.01)

    with pytest.raises(ZeroDivisionError):
        run(task, range(1000), 2)
    assert len(started) < 1000


def test_one_job_starts_no_thread(run_python, engine):
    code = f"""
        import threading
        import numpy as np
        import knn_xp as kx

        X = np.random.default_rng(0).standard_normal((3000, 50), np.float32)
        for n_jobs in (1, 2):
            kx.kneighbors(X, engine={engine!r}, n_jobs=n_jobs)
            print(threading.active_count() > 1)
    """
    assert run_python(code).split() == ["False", "True"]


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(8), raising=False)
    for variable in THREAD_VARIABLES:
        monkeypatch.delenv(variable, raising=False)


@pytest.mark.usefixtures("eight_cores")
@pytest.mark.parametrize(("n_jobs", "threads"), [(None, 8), (-1, 8), (-2, 7), (-99, 1), (3, 3)])
def test_n_jobs(n_jobs, threads):
    assert thread_count(n_jobs) == threads


@pytest.mark.usefixtures("eight_cores")
@pytest.mark.parametrize("variable", THREAD_VARIABLES)
def test_the_environment_limits_threads_unless_n_jobs_is_given(monkeypatch, variable):
    for text, threads in {"3": 3, "2,1": 2, "64": 8, "0": 8, "": 8, "auto": 8}.items():
        monkeypatch.setenv(variable, text)
        assert (thread_count(), thread_count(5)) == (threads, 5)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_interrupting_short_searches_leaves_their_helpers_usable(run_python):
    code = """
        import signal, time
        import numpy as np
        import knn_xp as kx
        from knn_xp.kernels.cpu import crew

        rng = np.random.default_rng(0)
        X = rng.random((3000, 20), np.float32)
        right = kx.kneighbors(X, X[:9], 5, engine="portable").indices
        for _ in range(50):
            kx.kneighbors(X, X[:9], 5, engine="compiled")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(1500):
            time.sleep(0.001)
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 2e-4))
                for _ in range(10_000):
                    kx.kneighbors(X, X[:9], 5)
            except KeyboardInterrupt:
                pass
        while crew._crew.awake:
            time.sleep(0.001)
        print(np.array_equal(kx.kneighbors(X, X[:9], 5).indices, right))
    """
    assert run_python(code) == "True"
