"""A user's model class as text in the config, so that any worker and any later job can build it."""

import ast
from pathlib import Path

from forge_ray.config import Model
from forge_ray.errors import BadInput
from forge_ray.models.custom.imports import parse, project_modules, read_code
from forge_ray.storage import absolute

CUSTOM_CODE_FIELDS = {"block", "module", "source", "modules"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)


def class_field(model: Model) -> str:
    return "block" if model.block else "module"


def with_source(model: Model) -> Model:
    """Turn "file.py:Name" into "Name", with the whole file in `source` and what it imports in `modules`."""
    if model.block and model.module:
        raise BadInput("Set model.block or model.module, not both.")
    if not (model.block or model.module):
        return model
    try:
        return model.model_copy(update=_stored_code(model))
    except BadInput as error:
        raise BadInput(f"model.{class_field(model)}: {error}") from None


def has_same_code(stored: Model, new: Model) -> bool:
    """Comments and layout do not count."""
    if stored.modules is None:
        return _is_excerpt(stored, new)
    return _syntax(stored) == _syntax(new)


def refuse_untrusted(run: object) -> BadInput:
    return BadInput(
        f"{run} has a model of its own, whose code this command would run. Read model.source and "
        "model.modules in the run's config.toml, and add --trust-code if you trust them."
    )


def _stored_code(model: Model) -> dict[str, object]:
    field, folders = class_field(model), [Path.cwd()]
    place, _, name = getattr(model, field).rpartition(":")
    if not name.isidentifier():
        raise BadInput(f"{name!r} is not a class's name. Give a class, file.py:Name or module:Name.")
    if place.endswith(".py"):
        file = Path(absolute(place)).resolve()  # as Python does, to find its neighbours
        source = read_code(file)
        folders.insert(0, file.parent)
        if any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(parse(source, file))):
            root = next(each for each in file.parents if not (each / "__init__.py").is_file())
            source = _importing(".".join(file.relative_to(root).with_suffix("").parts), name)
            folders[0] = root
        return {field: name, "source": source, "modules": project_modules(source, folders)}
    if place:
        source = _importing(place, name)
        if modules := project_modules(source, folders):
            return {field: name, "source": source, "modules": modules}
        return {"source": None, "modules": None}  # an installed package
    if not model.source:
        raise BadInput(f"say where {name} is, as file.py:{name} or module:{name}.")
    if model.modules is None:
        return {"modules": project_modules(model.source, folders)}
    return {}


def _importing(module: str, name: str) -> str:
    return f"from {module} import {name}\n"


def _syntax(model: Model) -> tuple[object, ...]:
    files = {"model.source": model.source or "", **(model.modules or {})}
    return model.block, model.module, {name: ast.dump(parse(text, name)) for name, text in files.items()}


def _is_excerpt(stored: Model, new: Model) -> bool:
    """A run without `modules` holds a module's name, or only those statements that its class refers to."""
    place, _, name = (stored.block or stored.module or "").rpartition(":")
    if (stored.block, stored.module) != (new.block, new.module):
        return class_field(stored) == class_field(new) and new.source == _importing(place, name)
    excerpt = parse(stored.source or "", "model.source")
    kept, used = [ast.unparse(each) for each in excerpt.body], _names(excerpt)
    whole = {each: ast.unparse(each) for each in parse(new.source or "", "model.source").body}
    others = [each for each, text in whole.items() if text not in kept]
    return [text for text in whole.values() if text in kept] == kept and not any(
        _may_change(each, used) for each in others
    )


def _may_change(statement: ast.stmt, names: set[str]) -> bool:
    if isinstance(statement, _DEFINITIONS):
        return getattr(statement, "name", None) in names
    if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
        return False
    changed = statement.targets if isinstance(statement, ast.Assign) else [statement]
    return any(_names(each) & names for each in changed)


def _names(tree: ast.AST) -> set[str]:
    return {
        node.id if isinstance(node, ast.Name) else node.name
        for node in ast.walk(tree)
        if isinstance(node, ast.Name | ast.ClassDef)
    }
