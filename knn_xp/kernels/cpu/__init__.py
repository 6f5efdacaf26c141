"""Numba kernels for the CPU. ``engine`` offers the planner three screens:

- ``direct`` searches rows as they are: a few queries ``singly``, and more by ``staging`` the rows for ``abreast``.
- ``screen`` first has ``encode`` round the rows to codes, perhaps after ``projecting``, and perhaps ``tree`` order them
  into leaves. Queries then go through ``scan``, or in ``packets`` through ``abreast``.
- ``distinct`` puts either over one of each set of ``copies``.

``small`` runs ``direct`` without an index or a plan. Short jobs are cut into ``shares`` for a ``crew`` of threads
inside one call of a kernel. For the two searches of ``coded`` rows, ``courses`` lays that call out.

``abreast`` works on ``groups`` of queries. ``scouting`` may go before it, ``crowds`` thins its lists, and ``settling``
comes after, with the last survivors ``deferred``. For k=1, clear ``winners`` skip all that.

``marking`` and ``keeping`` are the inner loops of ``scan`` and ``abreast``, both made of what ``compare`` writes.
``bounds`` turns their scores into bounds, ``verify`` gives survivors the deciding ``distance``, ``cosine`` or
``powers``, and ``ranking`` keeps the best. ``short`` rows of a ``matrix``, and float32 ``estimates``, are measured in
``stacks``.

Kernels release the GIL, allocate nothing, and take the dtype and metric as run-time values, so that each is compiled
once for all inputs. For the same reason a constant goes to a helper as ``np.int64(0)`` or the like: Numba would
compile the helper again for each literal.
"""
