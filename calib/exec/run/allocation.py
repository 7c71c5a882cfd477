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


def configure(options: ort.SessionOptions, small: bool) -> None:
    """Set up a session. `small` says that it runs on the CPU, in a schedule whose tensors are all small."""
    if small and platform.libc_ver()[0] == "glibc":
        _let_heaps_keep_blocks()
        options.enable_cpu_mem_arena = False
    else:
        _share_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")


@cache
def _let_heaps_keep_blocks() -> None:
    """glibc takes each large block from the system and gives it back, at a page fault for every 4 KB.

    Once it has seen a larger one freed, as in any program that uses NumPy, it keeps up to twice that much for reuse.
    """
    np.empty(24 << 20, np.uint8)


@cache
def _share_arena() -> None:
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    with suppress(RuntimeError):  # The program has registered its own.
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg(0, -1, -1, -1))
