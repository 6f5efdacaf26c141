"""Exact search: screen cheaply, verify the survivors, and select by (distance, row number).

``index`` checks the input and keeps what has been prepared. ``planner`` chooses a screen from a sample of the
rows (``survey``). ``driver`` tiles the work and merges the answers (``select``). A screen maps rows to short
or low-precision codes (``embedding``) whose distances bound the true ones from below, so it can discard rows
that are provably too far; only the deciding distance of ``knn_xp.metrics`` ranks the rest. ``portable`` holds
the screens written in array API calls, and ``knn_xp.kernels`` the compiled ones.
"""
