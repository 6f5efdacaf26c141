"""CUDA kernels, launched through CuPy. Not yet run on a GPU, they are used only with ``engine="compiled"``.

``screen`` is the portable product screen with its heavy steps replaced: ``code`` rounds rows to 8-bit
integers or 16-bit floats, ``gemm`` multiplies them on tensor cores, and ``kernels.cu`` scans the products and
verifies the survivors. ``launch`` compiles that file, which needs no headers.
"""
