"""What ranks must agree on, sent through the group's store. No device is involved, so none can garble it."""

from typing import Any

import orjson
from torch.distributed import Store


class Control:
    """All ranks post in the same order, and collect a round before they have posted two more."""

    def __init__(self, store: Store, world_size: int) -> None:
        self._store: Any = store  # torch's annotations lack `append`
        self._world_size = world_size
        self._rounds = 0

    def post(self, value: Any) -> int:
        """Takes what JSON can hold, and waits for no other rank. Returns the round to collect."""
        self._rounds = number = self._rounds + 1
        store, posted, count = self._store, f"{number}/posted", f"{number}/count"
        store.append(posted, orjson.dumps(value).decode() + "\n")
        if store.add(count, 1) == self._world_size:
            # The last to come drops the repeats, so that what each rank reads does not grow with the group.
            distinct = dict.fromkeys(store.get(posted).splitlines())
            store.set(f"{number}/values", (b"[" + b",".join(distinct) + b"]").decode())
            for key in (posted, count, f"{number - 2}/values"):
                store.delete_key(key)
        return number

    def collect(self, number: int) -> list[Any]:
        """The distinct values of a round, in the same order on every rank, once all have posted."""
        return orjson.loads(self._store.get(f"{number}/values"))

    def gather(self, value: Any) -> list[Any]:
        return self.collect(self.post(value))

    def on_any_rank(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def barrier(self) -> None:
        self.gather(None)
