"""Process-wide tuning, which the command line applies and a library call does not."""

import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """Reduce the time spent in the garbage collector and the allocator. It may be called again."""
    # While torch is imported, collections of the oldest generation take a second and free nothing.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    gc.freeze()  # or the collection after each job would traverse the libraries' objects again
    if platform.libc_ver()[0] == "glibc":
        # Keep the buffers of each batch, which glibc would release and then fault in again.
        # Up to 2.34 it accepts at most 32 MiB, and the trim threshold alone is slower than none.
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_M_MMAP_THRESHOLD, 1 << 30) or mallopt(_M_MMAP_THRESHOLD, 32 << 20):
            mallopt(_M_TRIM_THRESHOLD, -1)
