"""Importing large libraries quickly, in processes that are our own."""

import atexit
import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Imports make a million objects that never die. Searching them for cycles costs a third of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@atexit.register
def _thaw() -> None:
    """Triton would list every frozen object of its own as a leak. Without it, exiting stays quick."""
    if "triton" in sys.modules:
        gc.unfreeze()
