"""Clocks that time one launch, in seconds. A launch queues work and returns its outputs."""

import ctypes
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

Launch = Callable[[], Any]

_HOLDS_US = (600, 3_000, 16_000)
_LONG_MS = 30  # Beside this, a late start does not show.
_CUDA_ERROR_NOT_READY = 600


class HostClock:
    def time(self, launch: Launch) -> float:
        start = time.perf_counter()
        jax.block_until_ready(launch())
        return time.perf_counter() - start


class DeviceClock:
    """Two CUDA events around the launch, on the stream that XLA computes on.

    The stream is held while the host queues the events and the launch, so the device meets them
    back to back. The time holds the kernels and the gaps between them, and no host work.
    """

    def __init__(self) -> None:
        self.stream = _xla_stream()
        self._stream = ctypes.c_void_p(self.stream)
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._usleep = ctypes.CDLL(None).usleep
        context = ctypes.c_void_p()
        self._call("cuStreamGetCtx", self._stream, ctypes.byref(context))
        self._call("cuCtxSetCurrent", context)
        self._start, self._end = ctypes.c_void_p(), ctypes.c_void_p()
        for event in (self._start, self._end):
            self._call("cuEventCreate", ctypes.byref(event), 0)

    def time(self, launch: Launch) -> float:
        """Tries again with a longer hold if the device started before the host had finished.

        A program that outlasts the longest hold waits for the device itself, and its time stands.
        """
        milliseconds = ctypes.c_float()
        for hold in _HOLDS_US:
            self._call("cuLaunchHostFunc", self._stream, self._usleep, ctypes.c_void_p(hold))
            self._call("cuEventRecord", self._start, self._stream)
            outputs = launch()
            self._call("cuEventRecord", self._end, self._stream)
            was_held = self._driver.cuEventQuery(self._start) == _CUDA_ERROR_NOT_READY
            self._call("cuEventSynchronize", self._end)
            jax.block_until_ready(outputs)
            del outputs
            self._call("cuEventElapsedTime", ctypes.byref(milliseconds), self._start, self._end)
            if was_held or milliseconds.value > _LONG_MS:
                break
        return milliseconds.value / 1e3

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            raise RuntimeError(f"{function} failed with CUDA error {status}")


def _xla_stream() -> int:
    streams = []
    report = buffer_callback(
        lambda context, _: streams.append(context.stream),
        jax.ShapeDtypeStruct((1,), np.int32),
        has_side_effect=True,
    )
    jax.jit(report)().block_until_ready()
    return streams[0]
