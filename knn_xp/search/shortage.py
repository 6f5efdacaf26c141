"""What a search does when a GPU is short of memory."""

from knn_xp.compat import HOST, Array, Place, item_size
from knn_xp.dispatch import Backend
from knn_xp.gpu import free_memory, make_room, out_of_memory
from knn_xp.search import driver
from knn_xp.search.planner import Planner
from knn_xp.search.prepare import Training
from knn_xp.search.select import Neighbours

_LEAST_MEMORY = 1 << 20


def place_to_keep(rows: Array, backend: Backend) -> tuple[Place, bool]:
    """Return where an index should keep its copy of ``rows``, and whether it must prepare them in chunks.

    Half of a GPU's free memory is left for searches. Rows kept on the host pass through it chunk by chunk.
    """
    if not backend.on_gpu:
        return backend.work, False
    room, (count, width) = free_memory(backend.work) // 2, rows.shape
    stored, codes = count * width * item_size(rows), 4 * count * (width + 8)
    return backend.work if stored <= room else HOST, stored + codes > room


def search_on_gpu(training: Training, planner: Planner, request: driver.Request) -> Neighbours:
    """Search, and start again in smaller chunks and tiles for as long as memory runs out.

    Whatever took the memory since the index was built may give it back, so nothing is remembered.
    """
    work, count, k = training.setting.backend.work, request.queries.shape[0], request.searched
    while True:
        try:
            return driver.search(training, planner.plan_for(count, k), request)
        except out_of_memory(work):
            # The exception holds on to the failed attempt's arrays until this block ends.
            training.forget()
        make_room(work, training.setting.backend.home)
        resources, free = training.setting.resources, free_memory(work)
        memory = min(resources.memory, 2 * free) // 4
        if memory < _LEAST_MEMORY:
            raise MemoryError(
                f"{work} has {free:,} bytes free, but searching {count:,} queries with k={k} needs about "
                f"{16 * count * k + 2 * _LEAST_MEMORY:,}. Free some of its memory, or use device='cpu'."
            )
        setting = training.setting._replace(resources=resources._replace(memory=memory))
        training = Training(training.rows, setting, borrowed=True)
        planner = Planner(training, planner.engine_name, count)
