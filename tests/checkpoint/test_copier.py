"""A copy that runs beside the next step still holds the state from before it."""

import threading

import pytest
import torch

from forge_ray.checkpoint.copier import Copier
from tests.support.copying import saved_beside_a_step
from tests.support.ranks import CPU, on_ranks, small_job


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_update_waits_for_a_slow_copy(ranks):
    for copied, before, after, held in on_ranks(ranks, saved_beside_a_step, small_job(), CPU):
        assert copied == before != after
        assert held > 0


def test_only_an_overlapping_copy_is_left_unfinished_and_its_error_is_kept():
    class Broken:
        def capture(self):
            raise torch.OutOfMemoryError(threading.current_thread().name)

    at_once, aside = Copier(), Copier(overlaps=True)
    with pytest.raises(torch.OutOfMemoryError, match="MainThread"):
        at_once.capture(Broken())
    assert at_once.take_unfinished() is None
    aside.capture(Broken())
    with pytest.raises(torch.OutOfMemoryError, match="copy"):
        aside.take_unfinished().result()
    assert aside.take_unfinished() is None
    aside.close()
