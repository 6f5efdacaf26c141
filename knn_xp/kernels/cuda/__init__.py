"""CUDA kernels, compiled by CuPy on first use. They need no headers.

A search is a scan, which gives each group of rows its two lowest keys, then ``settle.cu``, which verifies the
rows whose keys are low enough and selects among them. ``scan.cu`` makes keys on tensor cores, from the codes of
``encode.cu``. ``measure.cu`` makes them from deciding distances, where no code would help.
"""
