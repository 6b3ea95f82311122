"""A copy of the state that begins only when a step is about to change it."""

import threading
import time

import torch.distributed as dist

from forge_ray.checkpoint.copier import Copier
from forge_ray.checkpoint.shard_file import ShardFile
from forge_ray.data.batch import rank_rows
from forge_ray.train.engine import Engine
from tests.support.ranks import uneven_batch


def saved_beside_a_step(job, device):
    """Receipts of that copy and of the state before and after the step, and the seconds that it was held."""
    engine, copier, has_begun = Engine(job, device, 2), Copier(device, overlaps=True), threading.Event()
    engine.initialize()
    rows = rank_rows(job.train.global_batch, dist.get_rank(), dist.get_world_size())

    class LateFile(ShardFile):
        def capture(self):
            has_begun.wait()
            time.sleep(0.3)  # far longer than the rest of a step that did not wait
            super().capture()

    def receipt_now():
        file = copier.file_for(engine.state())
        copier.capture(file).result()
        return file.seal()[1]

    engine.step(1, uneven_batch(job, 1, rows)).wait()
    before, late = receipt_now(), LateFile(engine.state())
    engine.loss_module.register_forward_hook(lambda *_: has_begun.set())
    copy = copier.capture(late)
    result = engine.step(2, uneven_batch(job, 2, rows), copy=copier.take_unfinished()).wait()
    copy.result()
    outcome = late.seal()[1], before, receipt_now(), result.copy_wait_sec
    copier.close()
    engine.close()
    return outcome
