"""What every task of one preparation knows, and the receipts that let a later run skip it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import orjson
import xxhash

from forge_ray.data.manifest import UNFINISHED
from forge_ray.data.prepare.encoding.encoder import Shortcuts
from forge_ray.data.prepare.inputs.source import Reading
from forge_ray.data.shard import token_dtype
from forge_ray.storage import Folder


@dataclass(frozen=True)
class Recipe:
    """All that decides a document's ids and place, but for the files."""

    tokenizer_checksum: str
    vocab_size: int
    bos: int | None
    eos: int | None
    reading: Reading
    special_tokens: str | None  # text or keep; None: text, unless they are plainly structure
    packed: bool  # the files hold sequences of ids
    seed: int


@dataclass(frozen=True)
class Work:
    output: Folder
    recipe: Recipe
    shortcuts: Shortcuts
    skip_bad: bool

    @property
    def scratch(self) -> Folder:
        return self.output / UNFINISHED

    @property
    def dtype(self) -> str:
        return token_dtype(self.recipe.vocab_size)

    def once(self, inputs: object, do: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
        """What `do(name)` returned for these inputs, now or before an interruption."""
        name = xxhash.xxh3_128_hexdigest(orjson.dumps([self.recipe, inputs], default=list))
        receipt = self.scratch.read_json(f"{name}.json")
        if receipt is None or (receipt.get("skipped") and not self.skip_bad):
            receipt = do(name)
            self.scratch.write(f"{name}.json", orjson.dumps(receipt))
        return receipt
