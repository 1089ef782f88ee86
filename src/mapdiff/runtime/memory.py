"""Giving memory back, moving models to a device, and splitting batches on out-of-memory errors."""

import ctypes
import gc
import math
import platform
from collections.abc import Callable
from typing import Any, TypeVar

from mapdiff.errors import Refusal
from mapdiff.progress import console

T = TypeVar("T")

REMEDY = (
    "End other work on the GPU (see `nvidia-smi`), or use a larger one. Finished work is kept. bfloat16, a "
    "smaller judge, or shorter prompts and answers would also help, but once a study's held-out rows are "
    "open, such a change makes every claim exploratory."
)


def trim_heap() -> None:
    """glibc keeps the pages of freed tensors, which after a few batches add up to gigabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def release() -> None:
    """Collect garbage, and give back the memory that torch's CUDA cache and the heap hold."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    trim_heap()


def fitting(work: Callable[[], T], what: str) -> T:
    """Run `work`, turning an out-of-memory error into a refusal that names `what`."""
    import torch

    try:
        return work()
    except torch.OutOfMemoryError:
        raise Refusal(f"{what} does not fit in the GPU's memory. {REMEDY}") from None


def onto(model: Any, device: str, name: str) -> Any:
    import torch

    # cuDNN's attention makes a plan for each new length, and decoding has a new one at every step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return fitting(lambda: model.to(device), name).eval()


class BackOff:
    """Halves the batch on an out-of-memory error, and keeps that token limit for later batches."""

    def __init__(self, what: str, make_room: Callable[[], bool] = lambda: False) -> None:
        """`make_room` is called when a single row does not fit, and returns whether it freed memory."""
        self._what = what
        self._make_room = make_room
        self._tokens = math.inf

    def run(self, work: Callable[[slice], T], rows: int, length: int, groups: Any = None) -> list[T]:
        """Call `work` on consecutive slices of `rows` rows of `length` tokens. It must be safe to retry.

        Neighbours with equal `groups` [rows] stay in one slice if they fit.
        """
        import torch

        done: list[T] = []
        start = 0
        while start < rows:
            size = int(min(rows - start, max(self._tokens / length, 1)))
            if groups is not None and start + size < rows:
                size = next(
                    (n for n in range(size, 0, -1) if groups[start + n] != groups[start + n - 1]), size
                )
            try:
                done.append(work(slice(start, start + size)))
                start += size
                continue
            except torch.OutOfMemoryError:
                pass  # the error holds the failed work's tensors until this block ends
            if size > 1:
                self._tokens = math.ceil(size / 2) * length
                console.print(
                    f"  out of memory in {self._what}: going on with {math.ceil(size / 2)} rows at once"
                )
            elif not self._make_room():
                raise Refusal(
                    f"One row of {length:,} tokens does not fit on the GPU, in {self._what}. {REMEDY}"
                )
            release()
        return done
