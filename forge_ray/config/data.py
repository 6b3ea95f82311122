"""What a run trains on."""

from typing import Self

from pydantic import PositiveFloat, PositiveInt, field_validator, model_validator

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
    cache_gb: PositiveFloat = 0.5  # of tokens in each worker's memory

    @field_validator("path", "switch_path")
    @classmethod
    def _names_a_dataset(cls, mixture: Mixture | None) -> Mixture | None:
        if mixture is not None and not mixture:
            raise ValueError("is empty; give the folder that forge-ray prepare wrote")
        return mixture

    @field_validator("skip_steps")
    @classmethod
    def _are_ranges(cls, ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
        if any(first > last for first, last in ranges):
            raise ValueError("takes [first, last] pairs with first <= last, such as [[120, 130]]")
        return ranges

    @model_validator(mode="after")
    def _switch_has_both_fields(self) -> Self:
        if (self.switch_step is None) != (self.switch_path is None):
            raise ValueError("data.switch_step and data.switch_path go together; set both or neither")
        return self
