"""Runs the code that a config holds, to get the user's class."""

import ast
import contextlib
import hashlib
import importlib
import inspect
import io
import sys
import tempfile
import tokenize
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from forge_ray.config import Model
from forge_ray.config.section import leaves
from forge_ray.errors import BadInput
from forge_ray.models.custom.imports import read_code
from forge_ray.models.custom.source import class_field

# True while a job file runs only for its class, when it must not start its job.
IS_LOADING = ContextVar("is_loading", default=False)
STORED_CODE_PREFIX = "forge-ray-model-"
PLAIN_TYPES = (bool, int, float, str, type(None))


def load_class(model: Model) -> Any:
    field = class_field(model)
    module, _, name = getattr(model, field).rpartition(":")
    try:
        if module:
            return getattr(importlib.import_module(module), name)
        loaded = _run(model.source or "", tuple((model.modules or {}).items()), name)[0]
    except (ImportError, AttributeError) as error:
        raise BadInput(
            f"model.{field}: cannot load {getattr(model, field)} ({error}). Give a class, file.py:Name or "
            "module:Name; the packages that it imports must be installed on every node."
        ) from None
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        raise BadInput(
            f"model.{field}: its file raised {error!r}. Every worker runs a copy of the whole file, so put "
            'what only the job should do under `if __name__ == "__main__":`.'
        ) from None
    if not hasattr(loaded, name):
        raise BadInput(f"model.{field}: its file has no class {name} at its top level.")
    return getattr(loaded, name)


@cache
def _run(source: str, modules: tuple[tuple[str, str], ...], class_name: str) -> tuple[ModuleType, object]:
    """Once per process, since compiled code is kept by class. The folder lasts as long as the module."""
    name = f"own_model_{hashlib.sha256(repr((source, modules)).encode()).hexdigest()[:12]}"
    # Real files, because Triton, torch.compile and tracebacks read a function's source.
    folder = tempfile.TemporaryDirectory(prefix=STORED_CODE_PREFIX)
    for file, text in [*modules, (f"{name}.py", source)]:
        path = Path(folder.name, file)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_encoded(text))
    # This process may have imported the project's own copies, which can differ from the stored ones.
    tops = {PurePosixPath(file).parts[0].removesuffix(".py") for file, _ in modules}
    originals = {each: sys.modules.pop(each) for each in list(sys.modules) if each.split(".")[0] in tops}
    originals = {each: module for each, module in originals.items() if not _is_stored(module)}
    homes = [each for each in list(sys.modules.values()) if class_name in getattr(each, "__dict__", ())]
    sys.path.insert(0, folder.name)
    token = IS_LOADING.set(True)
    try:
        module = importlib.import_module(name)
    finally:
        IS_LOADING.reset(token)
    pairs = [(original, sys.modules[each]) for each, original in originals.items() if each in sys.modules]
    sys.modules.update(originals)  # the job may go on to use parts of them that the model does not need
    used = _names_in_classes([source, *dict(modules).values()])
    for original, copy in [*pairs, *((home, module) for home in homes if not _is_stored(home))]:
        if _text_of(original) == _text_of(copy):
            _refuse_late_changes(original, copy, used)
    return module, folder


def _is_stored(module: ModuleType) -> bool:
    """Whether it comes from a config. Namespace packages have a path but no file."""
    return STORED_CODE_PREFIX in str(getattr(module, "__spec__", None))


def _encoded(text: str) -> bytes:
    """In the encoding that the file declares."""
    return text.encode(tokenize.detect_encoding(io.BytesIO(text.encode()).readline)[0])


def _text_of(module: ModuleType) -> str | None:
    with contextlib.suppress(BadInput, TypeError):
        return read_code(Path(inspect.getfile(module)))
    return None


def _names_in_classes(texts: list[str]) -> set[str]:
    """A name that only the recipe reads, such as one made from the time, may differ between processes."""
    classes = [node for text in texts for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ClassDef)]
    nodes = [
        node for each in classes for node in ast.walk(each) if isinstance(node, ast.Name | ast.Attribute)
    ]
    return {node.id if isinstance(node, ast.Name) else node.attr for node in nodes}


def _refuse_late_changes(original: ModuleType, copy: ModuleType, used: set[str]) -> None:
    """Workers run only the stored files' top level, so a value that the job set elsewhere would be lost."""
    theirs = dict(_plain_values(copy))
    for name, value in _plain_values(original):
        if ("." in name or name in theirs) and name.rpartition(".")[2] in used and theirs.get(name) != value:
            raise BadInput(
                f"Your model's {name} is {value!r} in this job, but {theirs.get(name)!r} where its file "
                "is only imported, as on the workers. Set it at the top level of that file."
            )


def _plain_values(module: ModuleType) -> Iterator[tuple[str, object]]:
    for name, value in vars(module).items():
        if isinstance(value, type) and value.__module__ == module.__name__:
            members = vars(value).items()
            yield from ((f"{name}.{key}", each) for key, each in members if _is_plain(key, each))
        elif _is_plain(name, value):
            yield name, value


def _is_plain(name: str, value: object) -> bool:
    # NaN differs from itself, and so would always seem changed.
    return not name.startswith("__") and all(
        isinstance(each, PLAIN_TYPES) and each == each for each in leaves(value)
    )
