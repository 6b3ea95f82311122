"""Where tasks run: in this process, in a pool on this machine, or wherever the caller places them."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from forge_ray.errors import ForgeError

Task = Callable[[], Any]


@dataclass(frozen=True)
class Workers:
    count: Callable[[], int]  # a cluster may grow
    submit: Callable[[Task], Future]

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[int, Any]]:
        """Each task's index and result, as it ends. Tasks may hold data, so they are drawn only as needed."""
        pending: dict[Future, int] = {}

        def finished(timeout: float | None) -> Iterator[tuple[int, Any]]:
            for future in wait(pending, timeout, FIRST_COMPLETED).done:
                if isinstance(result := future.result(), Exception):
                    raise result
                yield pending.pop(future), result

        for index, task in enumerate(tasks):
            pending[self.submit(_Reporting(task))] = index
            yield from finished(None if len(pending) > self.count() * 5 // 4 + 1 else 0)
        while pending:
            yield from finished(None)

    def in_order(self, tasks: Iterable[Task]) -> list[Any]:
        results = dict(self.run(tasks))
        return [results[index] for index in range(len(results))]


@dataclass(frozen=True)
class _Reporting:
    """Returns the errors that are meant for the user, so that no executor wraps them in a traceback."""

    task: Task

    def __call__(self) -> Any:
        try:
            return self.task()
        except (ForgeError, OSError) as error:
            return error


def _at_once(task: Task) -> Future:
    future: Future = Future()
    future.set_result(task())
    return future


IN_PROCESS = Workers(lambda: 1, _at_once)


@contextlib.contextmanager
def local_pool(count: int) -> Iterator[Workers]:
    # A forked child would inherit the storage client's and the tokenizer's threads in mid-step.
    context = multiprocessing.get_context("spawn")
    lifeline, held = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(count, context, _start_worker, (lifeline,))
    try:
        yield Workers(lambda: count, pool.submit)
        pool.shutdown()
    except BrokenExecutor:
        raise ForgeError(
            "A worker was killed, perhaps for lack of memory. Run the command again, with fewer --workers."
        ) from None
    finally:
        held.close()
        pool.shutdown(cancel_futures=True)


def _start_worker(lifeline: Any) -> None:
    """Workers end as soon as the parent fails or dies, which closes the lifeline."""

    def watch() -> None:
        lifeline.poll(None)
        os._exit(1)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the pool already fills the cores
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
