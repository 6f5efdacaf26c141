"""Seeded data that is hard on a screen: a layout of points, some twists, a dtype, and queries to match."""

import numpy as np


def _low_rank(rng, rows, width):
    rank = rng.integers(1, 6)
    noise = rng.choice([0, 1e-7, 0.02, 0.2]) * rng.standard_normal((rows, width), np.float32)
    return rng.standard_normal((rows, rank)) @ rng.standard_normal((rank, width)) + noise


def _pixels(rng, rows, width):
    return np.clip(np.rint(100 + 40 * _low_rank(rng, rows, width)), 0, 255)


def _two_values(rng, rows, width):
    low, high = [(0.0, 1.0), (0.0, 255.0), (-1.0, 1.0), rng.standard_normal(2)][rng.integers(4)]
    # A share for each row puts whole rows at either extreme, where integer sums are largest.
    shares = rng.choice([0.0, 0.05, 0.5, 0.5, 0.5, 1.0], (rows, 1))
    return np.where(rng.random((rows, width), np.float32) < shares, high, low)


def _repeated(rng, rows, width):
    distinct = rng.choice([2, 7, 90])
    return rng.standard_normal((distinct, width))[rng.integers(distinct, size=rows)]


def _tight_clusters(rng, rows, width):
    return _repeated(rng, rows, width) + 10 ** rng.uniform(-15, -2) * rng.standard_normal((rows, width))


def _shell(rng, rows, width):
    """Rows at nearly one distance from the origin, so that only rounding orders them."""
    points = rng.standard_normal((rows, width))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def _mostly_zero(rng, rows, width):
    return _low_rank(rng, rows, width) * (rng.random((rows, rng.choice([1, width]))) < 0.1)


LAYOUTS = {
    "gaussian": lambda rng, rows, width: rng.standard_normal((rows, width)),
    "heavy tails": lambda rng, rows, width: rng.standard_cauchy((rows, width)),
    "lattice": lambda rng, rows, width: 1.0 * rng.integers(-2, 3, (rows, width)),
    "constant": lambda rng, rows, width: np.full((rows, width), rng.choice([0, 0.1])),
    "permuted": lambda rng, rows, width: rng.permuted(np.tile(rng.random(width), (rows, 1)), axis=1),
    "low rank": _low_rank,
    "pixels": _pixels,
    "two values": _two_values,
    "repeated": _repeated,
    "tight clusters": _tight_clusters,
    "shell": _shell,
    "mostly zero": _mostly_zero,
}


def _with_outlier(rng, values, decades, copies):
    far = 10 ** rng.uniform(1, min(rng.choice([12, 310]), decades)) * rng.standard_normal(values.shape[1])
    values[rng.integers(len(values), size=copies)] = far
    return values


def _scales(rng, decades, shape):
    return 10 ** (rng.uniform(-1, 1, shape) * min(rng.choice([3, 10, 310]), decades))


# Each takes the values and how many powers of ten their dtype can hold.
TWISTS = {
    "offset": lambda rng, values, decades: values + 10 ** rng.uniform(1, min(17, decades)),
    "outlier": lambda rng, values, decades: _with_outlier(rng, values, decades, 1),
    "outliers": lambda rng, values, decades: _with_outlier(rng, values, decades, 1 + len(values) // 20),
    "column scales": lambda rng, values, decades: values * _scales(rng, decades, values.shape[1]),
    "row scales": lambda rng, values, decades: values * _scales(rng, decades, (len(values), 1)),
    "constant columns": lambda rng, values, _: np.where(rng.random(values.shape[1]) < 0.7, values[0], values),
    "sorted": lambda rng, values, _: values[np.argsort(values[:, 0])[:: rng.choice([1, -1])]],
    "huge": lambda rng, values, decades: (
        values * 10 ** (decades * rng.choice([0.2, 0.5, 1]) - 3 * rng.random())
    ),
    "tiny": lambda rng, values, decades: (
        values * 10 ** (-decades * rng.choice([0.2, 0.5, 1]) - min(15, decades / 5) * rng.random())
    ),
}

DTYPES = ["float64"] * 7 + ["float32"] * 6 + ["uint8"] * 3
DTYPES += ["float16", "bool", "int8", "int16", "uint16", "int32", "int64", "uint64"]


def _limits(dtype):
    if dtype.kind == "f":
        return -float(np.finfo(dtype).max), float(np.finfo(dtype).max)
    # The largest 64-bit integers round up, out of their range.
    return float(np.iinfo(dtype).min), float(np.iinfo(dtype).max) * (1 - 2.0**-52 * (dtype.itemsize == 8))


def _held(values, dtype):
    """Return the nearest finite values of ``dtype``."""
    if dtype.kind == "b":
        return values > 0
    values = np.where(np.isnan(values), 0, values)
    return np.clip(values if dtype.kind == "f" else np.rint(values), *_limits(dtype)).astype(dtype)


def _nudged(rng, rows):
    """Move a few values of each row by one unit in the last place."""
    steps = rng.choice([-1, 1], rows.shape) * (rng.random(rows.shape) < 2 / (1 + rows.shape[1]))
    return _held(rows + steps * (np.spacing(rows) if rows.dtype.kind == "f" else 1.0), rows.dtype)


def _some(rng, X, count):
    return X[rng.integers(len(X), size=count)]


# Each takes the training rows and fresh rows from their distribution.
QUERIES = {
    "alike": lambda rng, X, fresh: fresh,
    "training rows": lambda rng, X, fresh: _some(rng, X, len(fresh)),
    "nudged rows": lambda rng, X, fresh: _nudged(rng, _some(rng, X, len(fresh))),
    "midpoints": lambda rng, X, fresh: _some(rng, X, len(fresh)) / 2 + _some(rng, X, len(fresh)) / 2,
    "origin": lambda rng, X, fresh: fresh * (rng.random((len(fresh), 1)) < 0.3),
    "outside": lambda rng, X, fresh: (fresh - 0.3) * _scales(rng, 300, (len(fresh), 1)),
}


def pick(rng, choices):
    choices = list(choices)
    return choices[rng.integers(len(choices))]


def hostile(rng, rows, width, queries, dtypes=DTYPES):
    """Return finite training rows, queries, and the names of what was done to them."""
    layout, asked, dtype = pick(rng, LAYOUTS), pick(rng, QUERIES), np.dtype(pick(rng, dtypes))
    twists = [pick(rng, TWISTS) for _ in range(pick(rng, [0, 0, 1, 1, 2]))]
    decades = 1 if dtype.kind == "b" else np.log10(_limits(dtype)[1])
    with np.errstate(all="ignore"):
        values = LAYOUTS[layout](rng, rows + queries, width)
        if dtype.kind in "iu" and layout != "pixels" and rng.random() < 0.7:
            low, high = _limits(dtype)
            values = (low + high) / 2 + values * (high - low) / pick(rng, [1, 8, 64])
        for twist in twists:
            values = TWISTS[twist](rng, values, decades)
        X = _held(values[:rows], dtype)
        if rng.random() < 0.15:
            twists.append("one unit apart")
            X[::2] = _nudged(rng, X[: rng.integers(1, 4)].take(range(0, rows, 2), axis=0, mode="wrap"))
        query_dtype = dtype if rng.random() < 0.7 else np.dtype(pick(rng, dtypes))
        found = _held(QUERIES[asked](rng, X, values[rows:]).astype(np.float64), query_dtype)
    return X, found, [layout, *twists, f"{dtype} rows", f"{query_dtype} queries, {asked}"]
