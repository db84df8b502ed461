"""Process-wide thread pool and allocator settings that affect frame latency."""

import ctypes

from threadpoolctl import threadpool_limits

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_MMAP_THRESHOLD_BYTES = 32 * 2**20  # glibc's maximum, which exceeds a 4K image


def configure_process() -> None:
    # The matrices are small, and idle BLAS threads busy-wait, which halves inference throughput.
    threadpool_limits(1, "blas")
    # By default, each freed image is unmapped, and the next one causes page faults.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
    mallopt(_M_TRIM_THRESHOLD, 2 * _MMAP_THRESHOLD_BYTES)
