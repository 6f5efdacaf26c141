"""Exact search and voting on a ``dask.distributed`` cluster.

The training rows are cut into shards, each an `knn_xp.Index` on a worker. Every block of queries visits every
shard, the answers are merged by (distance, row number), and the vote comes last, so the results are those of
one machine, bit for bit. ``docs/scaling.md`` shows how to start a cluster.

Dask is imported only when a function here is called.
"""

from knn_xp.distributed.index import ShardedIndex, classify, kneighbors

__all__ = ["ShardedIndex", "classify", "kneighbors"]
