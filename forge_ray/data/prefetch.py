"""Making batches on a background thread, ahead of the steps that need them."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator

from forge_ray.data.batch import Batch

EXIT_SECONDS = 1.0  # a request that hangs is left to time out on its own


@contextlib.contextmanager
def prefetch(
    make: Callable[[int, threading.Event], Batch], steps: Iterable[int], depth: int
) -> Iterator[Iterator[Batch]]:
    """At most `depth` batches wait. `make` should give up when its event is set."""
    ready: queue.SimpleQueue[Batch | BaseException | None] = queue.SimpleQueue()
    wanted, cancelled = threading.Event(), threading.Event()

    def produce() -> None:
        try:
            for step in steps:
                while ready.qsize() >= depth and not cancelled.is_set():
                    wanted.wait()
                    wanted.clear()
                if cancelled.is_set():
                    break
                ready.put(make(step, cancelled))
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    def consume() -> Iterator[Batch]:
        while (item := ready.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            if ready.qsize() <= depth // 2:  # refilling in bursts spares most steps a thread switch
                wanted.set()
            yield item

    thread = threading.Thread(target=produce, name="data-prefetch", daemon=True)
    thread.start()
    try:
        yield consume()
    finally:
        cancelled.set()
        wanted.set()
        thread.join(EXIT_SECONDS)
