"""Places prepare's tasks on the cluster's CPUs."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from forge_ray.cluster.connect import connected
from forge_ray.data.prepare.workers import Task, Workers
from forge_ray.errors import ForgeError


@contextlib.contextmanager
def cluster_workers(limit: int | None) -> Iterator[Workers]:
    with connected():
        import ray

        # Tasks write whole files under names drawn from their inputs, so running one twice is harmless.
        @ray.remote(num_cpus=1, max_retries=10, scheduling_strategy="SPREAD")
        def prepare_task(task: Task) -> Any:
            return task()

        running = set()

        def submit(task: Task) -> Future:
            reference = prepare_task.remote(task)
            running.add(reference)
            future = reference.future()
            future.add_done_callback(lambda _: running.discard(reference))
            return future

        def count() -> int:
            cpus = max(1, int(ray.cluster_resources().get("CPU", 0)))
            return min(cpus, limit or cpus)

        try:
            yield Workers(count, submit)
        except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError) as error:
            raise ForgeError(
                f"A task kept losing its worker. Run the command again to resume.\n{error}"
            ) from None
        finally:
            for reference in running.copy():
                ray.cancel(reference)
