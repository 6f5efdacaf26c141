"""A GPU's free memory, and the error when it runs out, for CuPy and PyTorch."""

from knn_xp.compat import Place


def free_memory(place: Place) -> int:
    """Return the bytes that could be allocated now, counting blocks that the library has cached."""
    if place.library == "torch":
        import torch

        cached = torch.cuda.memory_reserved(place.device) - torch.cuda.memory_allocated(place.device)
        return int(torch.cuda.mem_get_info(place.device)[0] + cached)
    import cupy

    with place.current():
        pool = cupy.get_default_memory_pool()
        free, limit = place.device.mem_info[0] + pool.free_bytes(), pool.get_limit()
        return int(max(0, min(free, limit - pool.used_bytes())) if limit else free)


def make_room(work: Place, home: Place) -> None:
    """Have PyTorch give back the blocks that it has cached, which CuPy cannot use, if the card is filling up."""
    if (home.library, work.library) == ("torch", "cupy"):
        import torch

        free, total = work.device.mem_info
        if free < total / 2:
            torch.cuda.empty_cache()


def out_of_memory(place: Place) -> type[Exception]:
    """Return the exception that a failed allocation raises."""
    if place.library == "torch":
        import torch

        return torch.cuda.OutOfMemoryError
    return MemoryError
