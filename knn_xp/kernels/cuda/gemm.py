"""Dot products on tensor cores with 32-bit results, which ``cupy.matmul`` does not offer.

This is the only use of a part of CuPy that is not public.
"""

import numpy as np

from knn_xp.compat import Array

# cuBLAS wants rows to start at multiples of this many bytes, and refuses some int8 shapes that are not
# multiples of this many rows.
ALIGNMENT = 16

# For each dtype of operand: that of the result, then cudaDataType for both, then cublasComputeType_t.
_TYPES = {"int8": (np.int32, 3, 10, 72), "float16": (np.float32, 2, 0, 68)}
_PLAIN, _TRANSPOSED, _ANY_ALGORITHM = 0, 1, -1


def dot_products(queries: Array, rows: Array) -> Array:
    """Return ``queries @ rows.T`` for int8 or float16 matrices, whose rows may be spaced apart."""
    import cupy
    from cupy_backends.cuda.libs import cublas

    dtype, operand_type, result_type, compute_type = _TYPES[rows.dtype.name]
    (count, width), size = queries.shape, rows.dtype.itemsize
    products = cupy.empty((count, rows.shape[0]), dtype)
    one, zero = np.ones(1, dtype), np.zeros(1, dtype)
    # cuBLAS reads matrices by columns, so it is asked for the transpose.
    cublas.gemmEx(
        cupy.cuda.get_cublas_handle(),
        *(_TRANSPOSED, _PLAIN, rows.shape[0], count, width),
        one.ctypes.data,
        *(rows.data.ptr, operand_type, rows.strides[0] // size),
        *(queries.data.ptr, operand_type, queries.strides[0] // size),
        zero.ctypes.data,
        *(products.data.ptr, result_type, rows.shape[0]),
        compute_type,
        _ANY_ALGORITHM,
    )
    return products
