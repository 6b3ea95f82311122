"""What a run trains on."""

from pydantic import PositiveFloat, PositiveInt

from forge_ray.config.section import Section

# One dataset, or several with their weights.
Mixture = str | dict[str, PositiveFloat]


class Data(Section):
    path: Mixture | None = None  # None: the built-in corpus
    seq_len: PositiveInt = 128
    mask_documents: bool = False
    switch_step: PositiveInt | None = None  # the first step that reads switch_path
    switch_path: Mixture | None = None
    skip_steps: list[tuple[PositiveInt, PositiveInt]] = []  # noqa: RUF012 - first and last, inclusive
    cache_gb: PositiveFloat = 1.0
