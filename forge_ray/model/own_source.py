"""A user's model class as text in the config, so that any worker and any later job can build it."""

import ast
import hashlib
import importlib
import linecache
import sys
import types
from functools import cache
from pathlib import Path
from typing import Any

from forge_ray.config import Model
from forge_ray.errors import BadInput

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def with_source(model: Model) -> Model:
    """Turn "file.py:Name" into "Name", with the code that the class needs in `source`."""
    if model.block and model.module:
        raise BadInput("Set model.block or model.module, not both.")
    field = "block" if model.block else "module"
    file, _, name = (model.block or model.module or "").rpartition(":")
    if not file.endswith(".py"):
        return model
    try:
        statements = ast.parse(Path(file).expanduser().read_bytes(), file).body
    except (OSError, SyntaxError) as error:
        raise BadInput(f"model.{field}: cannot read {file}: {error}") from None
    statements = [each for each in statements if not _is_main_guard(each)]
    if not any(name in _names_set(each) for each in statements):
        raise BadInput(f"model.{field}: {file} has no class {name} at its top level.")
    return model.model_copy(update={field: name, "source": _needed_by(name, statements)})


def own_class(model: Model) -> Any:
    """Runs the user's code."""
    field, reference = ("block", model.block) if model.block else ("module", model.module)
    module, _, name = (reference or "").rpartition(":")
    try:
        return getattr(importlib.import_module(module) if module else _run(model.source or ""), name)
    except (ImportError, AttributeError) as error:
        raise BadInput(
            f"model.{field}: cannot load {reference} ({error}). Give a class, file.py:Name or module:Name; "
            "what it imports must be installed on every node."
        ) from None


@cache
def _run(source: str) -> types.ModuleType:
    """Once per process, since compiled code is kept by class."""
    module = types.ModuleType(f"own_model_{hashlib.sha256(source.encode()).hexdigest()[:12]}")
    file = f"<{module.__name__}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # for tracebacks
    sys.modules[module.__name__] = module
    exec(compile(source, file, "exec"), module.__dict__)
    return module


def _needed_by(name: str, statements: list[ast.stmt]) -> str:
    """Leave out the rest of the file: it would start the job, and an edit to it must not block a resume."""
    variables = {
        each for statement in statements if isinstance(statement, ast.Assign | ast.AnnAssign)
        for each in _names_set(statement)
    }  # fmt: skip
    needed, kept = {name, "*"}, set[ast.stmt]()
    while more := [
        each
        for each in statements
        if each not in kept and needed & (_names_set(each) | (_names_changed(each) & variables))
    ]:
        kept.update(more)
        needed |= {node.id for each in more for node in ast.walk(each) if isinstance(node, ast.Name)}
    return "\n".join(ast.unparse(each) for each in statements if each in kept) + "\n"


def _names_set(node: ast.AST) -> set[str]:
    """The module-level names that a statement binds. "*" stands for those that cannot be listed."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.ImportFrom) and node.module == "__future__":
        return {"*"}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.split(".")[0]}
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return {node.id}
    if isinstance(node, ast.comprehension):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in _names_set(child)}


def _names_changed(statement: ast.stmt) -> set[str]:
    """`table` for `table[key] = value` and `table.update(...)`, also in a loop or a branch."""
    if isinstance(statement, _DEFINITIONS):
        return set()
    changed: list[ast.expr] = []
    for node in ast.walk(statement):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            changed.append(node.value.func)
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            changed.append(node.value)
    return {node.id for each in changed for node in ast.walk(each) if isinstance(node, ast.Name)}


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"
