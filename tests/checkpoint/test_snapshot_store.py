import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from forge_ray.checkpoint.catalog import Receipt
from forge_ray.checkpoint.snapshot_store import Generation, SnapshotStore, newest_complete, placement

DATA, RECEIPT = np.zeros(4, np.uint8), Receipt(4, 0, "")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(ranks_per_node=st.lists(st.integers(1, 3), min_size=2, max_size=5), data=st.data())
def test_a_complete_snapshot_survives_the_loss_of_any_node_at_any_moment(ranks_per_node, data):
    node_by_rank = [f"node{node}" for node, count in enumerate(ranks_per_node) for _ in range(count)]
    holders = placement(node_by_rank, dict.fromkeys(node_by_rank, 1e9), shard_bytes=4)
    shelves = {node: SnapshotStore() for node in node_by_rank}
    copies = [(index, node) for index, nodes in enumerate(holders) for node in nodes]
    complete = None
    for step in (1, 2, 3):
        new = Generation(1, step, len(node_by_rank))
        arrived = copies if step < 3 else data.draw(st.lists(st.sampled_from(copies), unique=True))
        for index, node in arrived:
            shelves[node].make_room(new, complete)
            shelves[node].put(new, index, DATA, RECEIPT)
        complete = new
    del shelves[data.draw(st.sampled_from(node_by_rank))]
    inventories = {node: store.inventory(1) for node, store in shelves.items()}
    snapshot = newest_complete(inventories)
    assert snapshot.generation.step >= 2
    assert all(
        (snapshot.generation, index) in inventories[nodes[0]] for index, nodes in enumerate(snapshot.holders)
    )
    assert all(len({generation for generation, _ in each}) <= 2 for each in inventories.values())


def test_a_late_call_from_an_ended_group_cannot_remove_what_the_next_one_loads():
    store, kept = SnapshotStore(), Generation(1, 10, 1)
    store.put(kept, 0, DATA, RECEIPT)
    before = store.inventory(ended_attempt=1)
    store.make_room(Generation(1, 20, 1), complete=None)
    store.put(Generation(1, 20, 1), 0, DATA, RECEIPT)
    assert store.inventory(1) == before == {(kept, 0): RECEIPT}


def test_a_generation_with_a_missing_shard_is_not_used():
    assert newest_complete({"a": {(Generation(1, 10, 2), 0): RECEIPT}}) is None


def test_copies_are_made_only_where_two_generations_fit():
    nodes = ["a", "b"]
    assert placement(nodes, {"a": 400, "b": 400}, 100) == [["a", "b"], ["b", "a"]]
    assert placement(nodes, {"a": 400, "b": 399}, 100) == [["a"], ["b", "a"]]
    assert placement(nodes, {"a": 400, "b": 199}, 100) == []
