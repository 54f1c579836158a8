"""What times a run of calls: CUDA events on a GPU, and the wall clock on a CPU."""

import ctypes
import functools
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tvm
import tvm_ffi
from tvm.runtime import Device

from tvm_passes.execution import toolchain

Run = Callable[[], None]

# From CUDA's driver_types.h
_ATTRIBUTE_L2_CACHE_SIZE = 38
_STREAM_NON_BLOCKING = 1
_CAPTURE_RELAXED = 2  # an allocator may call cudaMalloc during the capture
_DEVICE_TO_DEVICE = 3


class Clock:
    """The wall clock. A CPU's caches are left warm."""

    cache_bytes = 0
    most_calls = 10_000
    """The most calls that one sample may hold."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside, TVM runs its work on the stream that this clock times."""
        yield

    def synchronize(self) -> None:
        """Wait for all of the device's work, and raise if any of it failed."""

    def recorded(self, run: Run) -> Run:
        """A replay of what `run` does on the device, without its host code. It may raise."""
        return run

    def seconds(self, run: Run) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start


def _cuda(function: str, *args: Any) -> None:
    runtime = toolchain.cuda_runtime()
    if status := getattr(runtime, function)(*args):
        runtime.cudaGetLastError()  # or the next launch would report it as its own
        runtime.cudaGetErrorString.restype = ctypes.c_char_p
        raise RuntimeError(f"{function}: {runtime.cudaGetErrorString(status).decode()}")


def _created(function: str, *args: Any) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _cuda(function, ctypes.byref(handle), *args)
    return handle


class GpuClock(Clock):
    """Events on a stream of its own, since the default stream cannot be captured in a graph."""

    most_calls = 128

    def __init__(self) -> None:
        size = ctypes.c_int()
        _cuda("cudaDeviceGetAttribute", ctypes.byref(size), _ATTRIBUTE_L2_CACHE_SIZE, 0)
        self.cache_bytes = size.value
        self._ballast = [tvm.runtime.empty((2 * size.value,), "uint8", tvm.cuda()) for _ in "ab"]
        self.stream = _created("cudaStreamCreateWithFlags", _STREAM_NON_BLOCKING)
        self._start, self._end = _created("cudaEventCreate"), _created("cudaEventCreate")

    @contextmanager
    def running(self) -> Iterator[None]:
        self.synchronize()
        with tvm_ffi.use_raw_stream(tvm.cuda(), self.stream.value or 0):
            yield
        self.synchronize()

    def synchronize(self) -> None:
        _cuda("cudaDeviceSynchronize")

    def recorded(self, run: Run) -> Run:
        graph, nodes = ctypes.c_void_p(), ctypes.c_size_t()
        runtime = toolchain.cuda_runtime()
        _cuda("cudaStreamBeginCapture", self.stream, _CAPTURE_RELAXED)
        try:
            try:
                run()
            except BaseException:
                runtime.cudaStreamEndCapture(self.stream, ctypes.byref(graph))
                runtime.cudaGetLastError()
                raise
            _cuda("cudaStreamEndCapture", self.stream, ctypes.byref(graph))
            _cuda("cudaGraphGetNodes", graph, None, ctypes.byref(nodes))
            if not nodes.value:
                raise RuntimeError("nothing was launched on the timer's stream")
            executable = _created("cudaGraphInstantiate", graph, ctypes.c_ulonglong(0))
        finally:
            if graph:
                runtime.cudaGraphDestroy(graph)

        def replay() -> None:
            _cuda("cudaGraphLaunch", executable, self.stream)

        weakref.finalize(replay, runtime.cudaGraphExecDestroy, executable)
        return replay

    def seconds(self, run: Run) -> float:
        # This copy empties L2. It also keeps the GPU busy while the host submits the run.
        to, source = (ctypes.c_void_p(tensor.data_ptr()) for tensor in self._ballast)
        size = ctypes.c_size_t(2 * self.cache_bytes)
        _cuda("cudaMemcpyAsync", to, source, size, _DEVICE_TO_DEVICE, self.stream)
        _cuda("cudaEventRecord", self._start, self.stream)
        run()
        _cuda("cudaEventRecord", self._end, self.stream)
        _cuda("cudaEventSynchronize", self._end)
        milliseconds = ctypes.c_float()
        _cuda("cudaEventElapsedTime", ctypes.byref(milliseconds), self._start, self._end)
        return milliseconds.value / 1e3


gpu = functools.cache(GpuClock)


def of(device: Device) -> Clock:
    """This process's clock for the CPU or for the first GPU."""
    return Clock() if device == tvm.cpu() else gpu()
