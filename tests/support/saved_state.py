"""Small training states, cut into shards as FSDP would."""

import torch

from forge_ray.checkpoint.catalog import Entry, shard_name
from forge_ray.checkpoint.reader import Reader
from forge_ray.checkpoint.shard_file import ShardFile
from forge_ray.checkpoint.state import Shard, State


def random_tensors(seed, rows=7):
    generator = torch.Generator().manual_seed(seed)
    shapes = {
        "model/matrix": (rows, 3),
        "model/vector": (2,),
        "optimizer/experts": (rows, 2, 2),
        "optimizer/steps": (),
    }
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def sharded(tensors, index=0, count=1):
    def local(tensor):
        if not tensor.ndim:
            return tensor.clone()
        chunks = tensor.chunk(count)
        return (chunks[index] if index < len(chunks) else tensor[:0]).clone()

    return State(
        {name: Shard(local(each), tuple(each.shape)) for name, each in tensors.items()}, index, count
    )


def same(state, other):
    return all(torch.equal(shard.local, other.tensors[name].local) for name, shard in state.tensors.items())


def save(submission, step, tensors, count=1, attempt=1):
    entry, receipts = Entry.new(submission, attempt, step), []
    for index in range(count):
        file = ShardFile(sharded(tensors, index, count))
        file.capture()
        data, receipt = file.seal()
        entry.folder.write(shard_name(index), data.data, sync=False)
        receipts.append(receipt)
    entry.commit(submission, receipts)
    return entry


def loaded(entry):
    """All of a checkpoint as one shard, in float32."""
    reader = Reader(entry.source())
    state = State({name: Shard(torch.empty(shape), shape) for name, shape in reader.shapes.items()}, 0, 1)
    reader.load(state)
    return state
