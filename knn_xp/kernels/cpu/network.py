"""Sort 32-bit keys with a bitonic network, which has no branch that depends on them."""

from typing import Any

import numpy as np
from numba.extending import intrinsic

from knn_xp.kernels.cpu.jit import inline
from knn_xp.kernels.cpu.vectors import SHORT, call, load_short, maximum, minimum, pick, store


def _exchanges(*patterns: int) -> Any:
    """Make an operation that, for each pattern in turn, puts every lane in order with lane ``lane ^ pattern``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        keys = values[0]
        for pattern in patterns:
            partners = pick(builder, [lane ^ pattern for lane in range(SHORT)], keys)
            low, high = (call(builder, name, keys.type, keys, partners) for name in ("smin.{}", "smax.{}"))
            keys = pick(builder, [lane + SHORT * (lane > lane ^ pattern) for lane in range(SHORT)], low, high)
        return keys

    return intrinsic(lambda typer, vector: (vector(vector), generate))


_sorted = _exchanges(1, 3, 1, 7, 2, 1, 15, 4, 2, 1)
_merged = _exchanges(8, 4, 2, 1)


@intrinsic
def _reversed(typer: Any, vector: Any) -> Any:
    return vector(vector), lambda context, builder, _, values: pick(builder, range(SHORT)[::-1], values[0])


@inline
def sort_keys(keys: np.ndarray, count: int) -> None:
    """Sort the first ``count`` int32 keys, a multiple of 16.

    The network is that for the next power of two. Every exchange moves the larger key up, so those that would
    reach past the end change nothing and are left out.
    """
    for start in range(0, count, SHORT):
        store(keys, start, _sorted(load_short(keys, start)))
    run = SHORT
    while run < count:
        for upper in range(run, count, SHORT):
            if upper & run:
                lower = upper ^ (2 * run - SHORT)
                one, other = load_short(keys, lower), _reversed(load_short(keys, upper))
                store(keys, lower, minimum(one, other))
                store(keys, upper, _reversed(maximum(one, other)))
        gap = run >> 1
        while gap >= SHORT:
            for upper in range(gap, count, SHORT):
                if upper & gap:
                    one, other = load_short(keys, upper - gap), load_short(keys, upper)
                    store(keys, upper - gap, minimum(one, other))
                    store(keys, upper, maximum(one, other))
            gap >>= 1
        for start in range(0, count, SHORT):
            store(keys, start, _merged(load_short(keys, start)))
        run *= 2
