import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from forge_ray.elastic.worker.control import Control
from forge_ray.elastic.worker.process_group import Aborted, ProcessGroup, open_store
from tests.support.servers import free_port


@pytest.mark.parametrize("world_size", [1, 2, 5])
def test_ranks_read_the_same_distinct_values_a_round_late_and_old_rounds_are_deleted(world_size):
    store, draw = dist.HashStore(), random.Random(world_size)
    posts = [[draw.choice([None, "a\nb", [1, True]]) for _ in range(60)] for _ in range(world_size)]

    def rank(values):
        control = Control(store, world_size)
        pending, seen = control.post(values[0]), []
        for value in values[1:]:
            previous, pending = pending, control.post(value)
            seen.append(control.collect(previous))
        return [*seen, control.collect(pending)]

    with ThreadPoolExecutor(world_size) as threads:
        first, *others = threads.map(rank, posts)
    assert all(seen == first for seen in others)
    for seen, posted in zip(first, zip(*posts, strict=True), strict=True):
        assert sorted(map(repr, seen)) == sorted(set(map(repr, posted)))
    assert store.num_keys() == 2


@pytest.mark.parametrize("first_rank_lives", [True, False])
def test_an_abort_ends_the_wait_for_a_peer(first_rank_lives):
    store = open_store("127.0.0.1")
    group = ProcessGroup(torch.device("cpu"), ("127.0.0.1", store.port if first_rank_lives else free_port()))
    threading.Timer(0.2, group.abort).start()
    with pytest.raises((Aborted, dist.DistError) if first_rank_lives else Aborted):
        group.join(1, 2)
    group.leave()
