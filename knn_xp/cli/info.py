"""``knn-xp info``."""

import platform
from importlib import metadata

import click

from knn_xp import __version__
from knn_xp.dispatch import gpu_count
from knn_xp.resources import thread_count

# Versions come from package metadata, since importing all of these would take many seconds.
_LIBRARIES = {
    "Array backends": ("numpy", "cupy", "torch", "jax"),
    "Other libraries": ("numba", "dask", "pyarrow", "matplotlib"),
}


@click.command()
def info() -> None:
    """List the backends, devices and threads that can be used.

    \b
    Example:
      knn-xp info
    """
    click.echo(f"knn-xp {__version__}, Python {platform.python_version()}, {platform.system()}")
    for heading, modules in _LIBRARIES.items():
        click.echo(f"\n{heading}")
        for module in modules:
            click.echo(f"  {module:<11} {_version(module)}")
    click.echo(f"\nDevices\n  {'cpu':<11} {platform.machine()}, {thread_count()} threads")
    for name, description in _gpus() or [
        ("cuda", "none usable; it needs an NVIDIA GPU, its driver and CuPy")
    ]:
        click.echo(f"  {name:<11} {description}")


def _version(module: str) -> str:
    # CuPy is packaged under a name for each CUDA version.
    for name in (module, f"{module}-cuda13x", f"{module}-cuda12x"):
        for distribution in metadata.distributions(name=name):
            return distribution.version
    return "not installed"


def _gpus() -> list[tuple[str, str]]:
    if not (count := gpu_count()):
        return []
    import cupy

    cards = map(cupy.cuda.runtime.getDeviceProperties, range(count))
    return [
        (f"cuda:{number}", f"{card['name'].decode()}, {card['totalGlobalMem'] / 2**30:.0f} GiB")
        for number, card in enumerate(cards)
    ]
