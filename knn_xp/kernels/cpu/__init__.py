"""Numba kernels for the CPU.

``screen`` builds and searches the index: ``encode`` rounds rows to codes, ``tree`` orders them into leaves,
``compare`` is the register-blocked inner loop, ``scan`` walks the leaves and ``candidates`` verifies what
survives with ``distance``. ``direct`` does without a screen. Kernels release the GIL, allocate nothing, and
take the dtype and metric as run-time values, so that each is compiled once for all inputs.
"""
