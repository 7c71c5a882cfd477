"""Choose where a segment's tensors get their memory.

With an arena each, as ONNX Runtime has it by default, the segments would together hold every activation. One arena for
all of them hands a buffer that is still in one core's cache to another core. Where cores do not share their caches,
that makes a small model three times as slow. glibc's malloc keeps a heap for each thread, so it serves small tensors.
"""

import platform
from contextlib import suppress
from functools import cache

import numpy as np
import onnxruntime as ort

SMALL_BYTES = 4 << 20
"""Larger tensors leave the cache anyway, and would fragment the heaps."""


def configure(options: ort.SessionOptions, small: bool) -> None:
    """Set up a session. `small` says that it runs on the CPU, and that no tensor has more than `SMALL_BYTES`."""
    if small and _has_thread_heaps():
        options.enable_cpu_mem_arena = False
    else:
        _share_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")


@cache
def _has_thread_heaps() -> bool:
    # glibc takes each large block from the system and gives it back, at a page fault for every 4 KB, until it has seen
    # a larger one freed. From then on it keeps up to twice that much for reuse.
    np.empty(7 * SMALL_BYTES, np.uint8)
    return platform.libc_ver()[0] == "glibc"


@cache
def _share_arena() -> None:
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    with suppress(RuntimeError):  # The program has registered its own.
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg(0, -1, -1, -1))
