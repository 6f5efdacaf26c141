"""Searches on a real cluster of worker processes, against a plain oracle and against one machine."""

import gc
import os
import pickle
import signal
import time
from collections import Counter

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.distributed import ShardedIndex, classify, kneighbors, tasks

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

# Uneven, with empty shards and shards smaller than k.
SHARDS = (0, 70, 2, 0, 1, 127, 0)


@pytest.fixture(scope="module")
def cluster():
    # Even without a dashboard the scheduler serves health pages, by default on a port that may be taken.
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        memory_limit=0,
    ) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def client(cluster):
    # Not the default client, so that every test also shows that `client=` is obeyed.
    with distributed.Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def tied():
    """Rows, queries and labels with many equal distances and equal rows."""
    random = np.random.default_rng(0)
    X, queries = (random.integers(0, 3, (count, 4)).astype(np.float32) for count in (200, 45))
    return X, queries, np.array(["pear", "fig", "apple", "kiwi"])[random.integers(0, 4, 200)]


def oracle(X, queries, k):
    distances = np.sqrt((((X if queries is None else queries)[:, None] - X.astype(float)) ** 2).sum(axis=2))
    if queries is None:
        np.fill_diagonal(distances, np.inf)
    indices = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, indices, axis=1), indices


def computed(client, *arrays):
    assert all(isinstance(array, da.Array) for array in arrays)
    results = client.compute(list(arrays), sync=True)
    assert [(r.shape, r.dtype) for r in results] == [(array.shape, array.dtype) for array in arrays]
    return results


def assert_same(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("k", [1, 7, 200])
@pytest.mark.parametrize("lazy_queries", [False, True])
@pytest.mark.parametrize("lazy_rows", [False, True])
def test_neighbours_are_the_stable_argsort(client, tied, lazy_rows, lazy_queries, k):
    X, queries, _ = tied
    found = kneighbors(
        da.from_array(X, (SHARDS, 3)) if lazy_rows else X,
        da.from_array(queries, ((20, 0, 24, 1), 2)) if lazy_queries else queries,
        k,
        client=client,
    )
    assert_same(computed(client, *found) if lazy_queries else found, oracle(X, queries, k))


@pytest.mark.parametrize("k", [1, 199])
@pytest.mark.parametrize("lazy", [False, True])
def test_leave_one_out(client, tied, lazy, k):
    X, _, y = tied
    index = ShardedIndex(da.from_array(X, (SHARDS, 4)) if lazy else X, y, client=client)
    answers = [*index.search(k=k), index.classify(k=k)]
    expected = [*oracle(X, None, k), kx.classify(X, y, k=k)]
    assert_same(computed(client, *answers) if lazy else answers, expected)


def test_leave_one_out_where_only_one_shard_holds_bytes(client):
    X = np.random.default_rng(1).integers(0, 256, (300, 512)).astype(np.float32)
    X[150:] += 0.25
    assert_same(kneighbors(X, k=3, client=client), kx.kneighbors(X, k=3))


def test_more_shards_than_one_merge_takes(client, tied):
    X, queries, _ = tied
    assert_same(kneighbors(da.from_array(X, (5, 4)), queries, 9, client=client), oracle(X, queries, 9))


@pytest.mark.parametrize(
    "metric", ["euclidean", "sqeuclidean", "manhattan", "chebyshev", "cosine", "hamming", "minkowski"]
)
def test_floats_equal_one_machine_bit_for_bit(client, metric):
    random = np.random.default_rng(2)
    X, queries = 1e6 + random.normal(size=(3000, 5, 8)), 1e6 + random.normal(size=(60, 5, 8))
    options = {"metric": metric, "p": 3 if metric == "minkowski" else None}
    found = kneighbors(da.from_array(X, (1100, 2, 8)), queries, 6, client=client, **options)
    assert_same(found, kx.kneighbors(X, queries, 6, **options))


@pytest.mark.parametrize("ties", ["lowest", "nearest"])
@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: np.exp(-distances)])
def test_votes_equal_one_machine(client, tied, weights, ties):
    X, queries, y = tied
    lazy = da.from_array(X, (SHARDS, 4)), da.from_array(y, 33), da.from_array(queries, ((20, 0, 25), 4))
    labels = classify(*lazy, 4, weights=weights, ties=ties, client=client)
    assert_same(computed(client, labels), [kx.classify(X, y, queries, 4, weights=weights, ties=ties)])


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "y", [np.arange(200) * -(10**12), np.repeat([0.5, -1.0], 100), np.array([*"ba" * 99, "é", "c"], object)]
)
def test_labels_come_back_as_given(client, tied, y, lazy):
    X, queries, _ = tied
    labels = classify(X, da.from_array(y[:, None], (64, 1)) if lazy else y, queries, 1, client=client)
    assert_same([labels], [y[oracle(X, queries, 1)[1][:, 0]]])


def test_one_query_and_no_queries(client, tied):
    X, queries, y = tied
    index, expected = ShardedIndex(X.tolist(), y.tolist(), client=client), oracle(X, queries, 3)
    label = kx.classify(X, y, queries[0], 3)
    assert_same(index.search(queries[0].tolist(), 3), [values[0] for values in expected])
    assert index.classify(queries[0], 3) == label
    lone = da.from_array(queries[0], 2)
    assert_same(computed(client, *index.search(lone, 3)), [values[0] for values in expected])
    assert client.compute(index.classify(lone, 3), sync=True) == label
    assert_same(index.search(queries[:0], 3), [values[:0] for values in expected])
    assert_same([index.classify(queries[:0], 3)], [y[:0]])


def test_answers_go_to_the_library_of_the_queries(client, tied, xp):
    X, queries, _ = tied
    found = kneighbors(xp.asarray(X), given := xp.asarray(queries), 3, client=client)
    distances, indices = oracle(X, queries, 3)
    assert type(found.indices) is type(given)
    np.testing.assert_array_equal(xp.host(found.distances), xp.rounded(distances))
    np.testing.assert_array_equal(xp.host(found.indices), indices)


@pytest.mark.filterwarnings("ignore:Dask currently has limited support")
def test_filtered_arrays_and_data_frames(client, tied):
    frames, pandas = pytest.importorskip("dask.dataframe"), pytest.importorskip("pandas")
    X, queries, y = tied
    table = frames.from_pandas(pandas.DataFrame(X, columns=list("abcd")).assign(label=y), npartitions=3)
    lazy = da.from_array(queries, (10, 4))
    labels = classify(table[list("abcd")], table["label"], lazy[lazy[:, 0] > 0], client=client)
    assert computed(client, labels)[0].tolist() == kx.classify(X, y, queries[queries[:, 0] > 0]).tolist()


def test_blocks_that_workers_map_from_files(client, tied, tmp_path):
    X, queries, _ = tied
    with dask.config.set(scheduler="synchronous"):
        da.to_npy_stack(tmp_path, da.from_array(X, (64, 4)))
    assert_same(kneighbors(da.from_npy_stack(tmp_path), queries, 3, client=client), oracle(X, queries, 3))


def test_only_the_queries_asked_for_are_read(client, tied):
    X, queries, _ = tied
    broken = da.from_delayed(dask.delayed(int)("unreadable"), (5, 4), np.float32)
    found = kneighbors(X, da.concatenate([da.from_array(queries), broken]), 2, client=client)
    assert_same(computed(client, found.indices[:45]), oracle(X, queries, 2)[1:])


def test_arrays_larger_than_a_message(client):
    X = np.random.default_rng(3).normal(size=(6000, 512))
    kept = X.copy()
    index = ShardedIndex(X, client=client)
    X[:] = 0
    assert_same(index.search(kept[::500], 1), [np.zeros((12, 1)), np.arange(0, 6000, 500)[:, None]])


def test_shards_are_built_once_stay_put_and_are_freed(client):
    def holdings(dask_worker):
        held = dask_worker.data.items()
        return {key: id(shard.index()) for key, shard in held if isinstance(shard, tasks.Shard)}

    def no_shards():
        gc.collect()
        return not any(client.run(holdings).values())

    wait_until(no_shards)
    X = np.random.default_rng(4).normal(size=(40_000, 128))
    index = ShardedIndex(X, client=client)
    before = client.run(holdings)
    assert [len(held) for held in before.values()] == [1, 1]
    for first in range(5):
        assert index.search(X[first : first + 4], 1).indices.ravel().tolist() == [*range(first, first + 4)]
        assert client.run(holdings) == before
    del index
    wait_until(no_shards)


def test_dask_knows_the_size_of_a_shard_and_can_copy_it(tied):
    X, queries, _ = tied
    shard = tasks.build_shard(X, 1000, None, 1, {})
    distances, indices = oracle(X, queries, 3)
    assert dask.sizeof.sizeof(shard) >= X.nbytes
    assert_same(pickle.loads(pickle.dumps(shard)).nearest(queries, 0, 3), [distances, indices + 1000])


@pytest.mark.parametrize(("options", "threads"), [({}, 1), ({"n_jobs": None}, 1), ({"n_jobs": 3}, 3)])
def test_a_task_has_one_thread_unless_told_otherwise(client, tied, options, threads):
    # A nanny sets these to 1, which a worker started without one cannot count on.
    client.run(lambda: os.environ.update(OMP_NUM_THREADS="8", MKL_NUM_THREADS="8", OPENBLAS_NUM_THREADS="8"))
    index = ShardedIndex(tied[0], client=client, **options)
    used = client.map(lambda shard: shard.index().setting.resources.threads, index._shards)
    assert client.gather(used) == [threads, threads]


def test_bad_values_are_named_by_their_row_in_the_whole_array(client, tied):
    X, queries, _ = tied
    bad = X.copy()
    bad[150, 2] = np.nan
    with pytest.raises(ValueError, match="X contains NaN or infinity, first in row 150, column 2"):
        ShardedIndex(da.from_array(bad, (SHARDS, 4)), client=client)
    with pytest.raises(ValueError, match="queries contains NaN or infinity, first in row 150, column 2"):
        computed(client, *kneighbors(X, da.from_array(bad, (64, 4)), client=client))
    with pytest.raises(ValueError, match=r"y has no label \(NaN or None\) in row 150"):
        classify(X, da.from_array(bad[:, 2], 64), queries, client=client)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda X, c: kneighbors(X, X, 201, client=c), ValueError, "from 1 to 200"),
        (lambda X, c: kneighbors(X, k=200, client=c), ValueError, "from 1 to 199"),
        (lambda X, c: kneighbors(X, X[:, :3], client=c), ValueError, r"4 columns, but queries .* \(200, 3\)"),
        (lambda X, c: kneighbors(X[:0], X, client=c), ValueError, "0 rows"),
        (lambda X, c: kneighbors(X[:, 0], X, client=c), ValueError, "X must have shape"),
        (lambda X, c: kneighbors(X * 1j, X, client=c), TypeError, "real numbers"),
        (lambda X, c: kneighbors(X, X, metric="far", client=c), ValueError, "metric must be one of"),
        (lambda X, c: classify(X, X[1:, 0], X, client=c), ValueError, "each of the 200 rows"),
        (lambda X, c: classify(X, X[:, 0], X, ties="coin", client=c), ValueError, "ties must be"),
        (lambda X, c: ShardedIndex(X, client=c).classify(X), ValueError, "no labels"),
        (lambda X, c: kneighbors(X, X, client=c.scheduler.address), TypeError, "client must be"),
        (lambda X, c: kneighbors(X, X), ValueError, "No Dask client"),
    ],
)
def test_bad_arguments(client, tied, call, error, message):
    with pytest.raises(error, match=message):
        call(da.from_array(tied[0], (64, 4)), client)


def test_the_current_client_is_the_default(client, tied):
    X, queries, _ = tied
    with client.as_current():
        assert_same(kneighbors(X, queries, 2), oracle(X, queries, 2))


@pytest.mark.parametrize("lazy_rows", [False, True])
def test_a_worker_killed_in_mid_job_changes_nothing(client, tied, tmp_path, lazy_rows):
    X, queries, y = tied
    gate = tmp_path / "open"

    def held_back(block, block_id=None):
        while block_id[0] == 8 and not gate.exists():
            time.sleep(0.02)
        return block

    client.wait_for_workers(2)
    index = ShardedIndex(da.from_array(X, (SHARDS, 4)) if lazy_rows else X, y, client=client)
    lazy = da.from_array(queries, (5, 4)).map_blocks(held_back, meta=queries[:0])
    answers = client.persist([*index.search(lazy, 6), index.classify(lazy, 6)])
    wait_until(lambda: any(future.done() for future in distributed.futures_of(answers)))
    holders = Counter(worker for held in client.who_has(index._shards).values() for worker in held)
    victim = holders.most_common(1)[0][0]
    os.kill(client.run(os.getpid)[victim], getattr(signal, "SIGKILL", signal.SIGTERM))
    wait_until(lambda: victim not in client.nthreads())
    gate.touch()
    assert_same(computed(client, *answers), [*oracle(X, queries, 6), kx.classify(X, y, queries, 6)])
    client.wait_for_workers(2)


def test_the_cluster_listens_only_on_this_machine(client):
    psutil = pytest.importorskip("psutil")
    processes = [psutil.Process(pid) for pid in (os.getpid(), *client.run(os.getpid).values())]
    sockets = [socket for process in processes for socket in process.net_connections()]
    assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}
