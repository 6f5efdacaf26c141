"""Devices, streams and memory. Work is done at once, but counts as queued until its stream is waited for."""

import threading
import weakref
from types import MappingProxyType

DEVICES = 2
# By cuBLAS handle.
MATH_MODES = {}


class _Current(threading.local):
    def __init__(self):
        self.devices = [0]
        self.streams = [[] for _ in range(DEVICES)]


_current = _Current()


class Device:
    compute_capability = "90"
    attributes = MappingProxyType({"MultiProcessorCount": 1})
    __hash__ = None

    def __init__(self, device=None):
        self.id = _current.devices[-1] if device is None else getattr(device, "id", device)

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __enter__(self):
        _current.devices.append(self.id)
        return self

    def __exit__(self, *_):
        _current.devices.pop()

    @property
    def mem_info(self):
        return POOL.capacity - POOL.most[self.id], POOL.capacity


class Stream:
    def __init__(self, non_blocking=False, ptr=None):
        self.device_id, self.waits, self.ptr = Device().id, 0, id(self) if ptr is None else ptr

    @classmethod
    def from_external(cls, stream):
        handle = stream.__cuda_stream__()[1]
        return _external.setdefault(handle, cls(ptr=handle))

    def synchronize(self):
        self.waits += 1

    def __enter__(self):
        _current.streams[Device().id].append(self)
        return self

    def __exit__(self, *_):
        _current.streams[Device().id].pop()


_external = {}
_defaults = [Stream(ptr=0) for _ in range(DEVICES)]
Stream.null = _defaults[0]


def current_stream(device_id=None):
    number = Device(device_id).id
    return (_current.streams[number] or [_defaults[number]])[-1]


class Pool:
    """Like CuPy's, it keeps what it has once taken from the driver."""

    capacity = 1 << 30

    def __init__(self):
        self.used, self.most, self.limits = ([0] * DEVICES for _ in range(3))
        self.lock = threading.RLock()

    def used_bytes(self):
        return self.used[Device().id]

    def free_bytes(self):
        return self.most[Device().id] - self.used_bytes()

    def free_all_blocks(self):
        self.most[Device().id] = self.used_bytes()

    def get_limit(self):
        return self.limits[Device().id]

    def set_limit(self, size):
        self.limits[Device().id] = size

    def change(self, device_id, size):
        with self.lock:
            if size > 0 and self.used[device_id] + size > (self.limits[device_id] or self.capacity):
                raise MemoryError(f"Out of memory allocating {size:,} bytes.")
            self.used[device_id] += size
            self.most[device_id] = max(self.most[device_id], self.used[device_id])


POOL = Pool()


class Memory:
    """One allocation on the current device, and the stream that last wrote to it."""

    def __init__(self, size):
        self.device = Device()
        POOL.change(self.device.id, size)
        weakref.finalize(self, POOL.change, self.device.id, -size)
        self.write()

    def write(self):
        self.stream = current_stream()
        self.waits = self.stream.waits

    def read(self, *, from_any_device=False):
        if self.device != Device() and not from_any_device:
            raise RuntimeError(f"An array on {self.device} was used while {Device()} was current.")
        if self.stream is not current_stream() and self.stream.waits == self.waits:
            raise RuntimeError("An array was used while another stream may still be writing it.")
