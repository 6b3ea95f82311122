"""Jobs from TOML and key=value, with errors that name the field and the fix."""

import contextlib
import difflib
import re
import reprlib
import tomllib
from collections.abc import Iterable
from typing import Any, get_args

import tomli_w
from pydantic import ValidationError

from forge_ray.config.job import Job
from forge_ray.config.section import leaves
from forge_ray.errors import BadInput

Settings = dict[str, Any]  # by dotted name

MOST_TOML_BYTES = 2**20
# tomllib's time and memory grow with the square of a dotted key's length.
LONG_DOTTED_KEY = re.compile(
    r"""(?:^|[\[{,])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){32}""", re.MULTILINE
)
LONGEST_KEY = 100

FIELDS = {
    f"{section}.{name}": field
    for section, outer in Job.model_fields.items()
    for name, field in outer.default.__class__.model_fields.items()
}


def flatten(job: Job) -> Settings:
    sections = job.model_dump(mode="json")
    return {
        f"{section}.{name}": value for section, fields in sections.items() for name, value in fields.items()
    }


def updated(job: Job, settings: Settings) -> Job:
    """Fields that nobody has set stay so, since some defaults depend on the rest of the job."""
    sections = job.model_dump(exclude_unset=True)
    for key, value in settings.items():
        if key not in FIELDS:
            raise BadInput(_unknown(key))
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    try:
        return Job.model_validate(sections)
    except ValidationError as error:
        raise explain(error) from None


def parse_assignments(arguments: Iterable[str]) -> Settings:
    settings = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise BadInput(
                f"{argument!r} is not a setting. Write section.field=value, such as train.steps=50."
            )
        key = key.removeprefix("--")
        if key not in FIELDS:
            raise BadInput(_unknown(key))
        settings[key] = _value(key, text)
    return settings


def parse_toml(data: bytes, origin: str) -> Settings:
    if len(data) > MOST_TOML_BYTES:
        raise BadInput(f"{origin} is larger than the {MOST_TOML_BYTES >> 20} MiB that a job file may have.")
    try:
        document = _load_toml(text := data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise BadInput(f"{origin} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = (
            ": " + repr(text.split("\n")[int(place[1]) - 1][:80]) if place else ""
        )  # shows what is invisible
        raise BadInput(f"{origin} is not valid TOML: {error}{line}") from None
    settings: Settings = {}
    for section, fields in document.items():
        if not isinstance(fields, dict):
            raise BadInput(f"{origin}: {_unknown(section)}")
        settings |= {f"{section}.{name}": value for name, value in fields.items()}
    if not settings:  # a pipe or a device also reads as empty
        raise BadInput(
            f"{origin} sets nothing. Give a regular file with settings, or no file for the tiny job."
        )
    return settings


def to_toml(job: Job) -> str:
    sections = job.model_dump(mode="json", exclude_none=True)
    has_crlf = any("\r\n" in leaf for leaf in leaves(sections) if isinstance(leaf, str))
    return tomli_w.dumps(sections, multiline_strings=not has_crlf)  # which would turn CRLF into LF


def to_assignment(key: str, value: Any) -> str:
    """The argument that `parse_assignments` reads back as `value`."""
    return f"{key}={value if isinstance(value, str) else _inline(value)}"


def explain(error: ValidationError) -> BadInput:
    """The first problem. `error` may come from a section built alone in a job file."""
    problem = error.errors()[0]
    path = [*([] if error.title == "Job" else [error.title.lower()]), *map(str, problem["loc"])]
    key = ".".join(path[:2])
    if problem["type"] == "extra_forbidden":
        return BadInput(_unknown(key))
    if problem["type"] == "value_error":
        return BadInput(f"{key}: {problem['msg'].removeprefix('Value error, ')}.")
    same_field = [each for each in error.errors() if each["loc"][:2] == problem["loc"][:2]]
    problem = max(same_field, key=lambda each: len(each["loc"]))  # of a union's complaints, the most specific
    return BadInput(f"{key}: {problem['msg'].removeprefix('Input ')}, not {reprlib.repr(problem['input'])}.")


def _load_toml(text: str) -> dict[str, Any]:
    if not LONG_DOTTED_KEY.search(text):
        with contextlib.suppress(RecursionError):
            return tomllib.loads(text)
    raise ValueError("it is nested far more deeply than any setting")


def _inline(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, dict):
        return "{" + ",".join(f"{_inline(key)}={_inline(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_inline, value))}]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").strip()


def _value(key: str, text: str) -> Any:
    """Pydantic reads numbers and booleans from text, so only lists, tables and none need parsing."""
    annotation = FIELDS[key].annotation
    if annotation is str:
        return text
    if text.lower() in ("none", "null") and type(None) in get_args(annotation):
        return None
    if text.startswith(("[", "{")) and annotation != str | None:
        try:
            (value,) = _load_toml(f"value = {text}").values()
        except ValueError:
            raise BadInput(
                f"{key}: {reprlib.repr(text)} is not a TOML list or table. Put quotes around text in it."
            ) from None
        return value
    return text.split(",") if isinstance(FIELDS[key].default, list) else text


def _unknown(key: str) -> str:
    key = key[:LONGEST_KEY]
    name = key.rpartition(".")[2].lower()
    elsewhere = [known for known in FIELDS if known.endswith(f".{name}")]
    near = difflib.get_close_matches(key.lower(), elsewhere or FIELDS, n=1, cutoff=0 if elsewhere else 0.6)
    hint = f"Did you mean {near[0]}?" if near else "forge-ray train --dry-run lists the settings."
    return f"There is no setting {key}. {hint}"
