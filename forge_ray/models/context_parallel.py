"""Attention over a sequence that a team of neighbouring ranks has split among them.

A rank keeps its own tokens everywhere else. For attention it trades them for all the tokens of a few heads,
so kernels, masks and the weights' sharding stay as they are.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from forge_ray.models.attention import attend


def own_tokens(seq_len: int, team_size: int) -> slice:
    index, length = dist.get_rank() % team_size, seq_len // team_size
    return slice(index * length, (index + 1) * length)


# An operator of its own, so that compiled code knows nothing of the group and outlives it.
@torch.library.custom_op("forge_ray::swap_in_team", mutates_args=())
def swap_in_team(parts: Tensor) -> Tensor:
    """`parts[i]` goes to the team's rank i, and the result's part i comes from it.

    All of the replica take part, so that there is no further communicator to connect and to abort.
    """
    size, rank, ranks = len(parts), dist.get_rank(), dist.get_world_size()
    first = rank - rank % size
    received = torch.empty_like(sent := parts.contiguous())
    if first + size > ranks:  # left over, and running rows that count for nothing
        dist.all_to_all_single(received[:0], sent[:0], [0] * ranks, [0] * ranks)
        return received.copy_(sent)
    counts = [int(first <= other < first + size) for other in range(ranks)]
    dist.all_to_all_single(received, sent, counts, counts)
    return received


swap_in_team.register_fake(lambda parts: parts.new_empty(parts.shape))
swap_in_team.register_autograd(lambda _, gradient: swap_in_team(gradient))


def attend_in_team(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, starts: Tensor | None, team_size: int
) -> Tensor:
    """As `attend`, with this rank's tokens. `mask` and `starts` are those of the whole sequence."""
    if (repeats := team_size // math.gcd(team_size, k.shape[2])) > 1:
        k, v = (each.repeat_interleave(repeats, dim=2) for each in (k, v))
    by_rank = [each.unflatten(2, (team_size, -1)).movedim(2, 0) for each in (q, k, v)]
    whole = swap_in_team(torch.cat(by_rank, dim=3)).movedim(0, 1).flatten(1, 2)
    q, k, v = (each.contiguous() for each in whole.split([each.shape[3] for each in by_rank], dim=2))
    output = attend(q, k, v, mask, starts)
    return swap_in_team(output.unflatten(1, (team_size, -1)).movedim(1, 0)).movedim(0, 2).flatten(2, 3)
