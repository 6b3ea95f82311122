"""What all sections of a job have in common."""

from collections.abc import Callable, Iterator
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

from forge_ray.errors import is_utf8

LARGEST_INTEGER = 2**64 - 1  # that a run's JSON can hold


def leaves(value: Any) -> Iterator[Any]:
    """A value's numbers and texts at any depth, with its tables' keys."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list | tuple):
            pending += value
        else:
            yield value


def _storable(value: Any) -> Any:
    for leaf in leaves(value):
        if isinstance(leaf, int) and abs(leaf) > LARGEST_INTEGER:
            raise ValueError("is too large; a whole number must fit in 64 bits")
        if isinstance(leaf, str) and not is_utf8(leaf):
            raise ValueError("is not valid UTF-8; if it is a path, rename the file or folder")
    return value


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        protected_namespaces=(),
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError(f"is not a switch, so it cannot be {str(value).lower()}")
        return value

    @field_validator("*", mode="wrap")
    @classmethod
    def _can_be_stored(cls, value: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
        if isinstance(cls.model_fields[info.field_name or ""].default, Section):
            return validate(value)  # which names the field within it
        return _storable(validate(_storable(value)))  # text becomes a number in between
