"""Finds the files of a user's project that some code imports, without running any of them."""

import ast
import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from forge_ray.errors import BadInput

MOST_CODE_BYTES = 2**19


def read_code(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_CODE_BYTES + 1)
        _check_size(len(data), path)
        return importlib.util.decode_source(data)
    except (OSError, SyntaxError, ValueError) as error:
        raise BadInput(f"cannot read {path}: {error}") from None


def parse(text: str, name: object) -> ast.Module:
    try:
        return ast.parse(text, str(name))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadInput(f"cannot read {name}: {error}") from None


def project_modules(source: str, folders: list[Path]) -> dict[str, str]:
    """Their text, by path. Modules are looked for in `folders`, and then wherever Python would find them."""
    modules: dict[str, str] = {}
    pending, size = [("", source)], len(source.encode())
    while pending:
        importer, text = pending.pop()
        for name in _imported_names(parse(text, importer or "model.source"), importer):
            for root, file in _project_files(name, folders):
                if file not in modules:
                    modules[file] = read_code(root / file)
                    _check_size(size := size + len(modules[file].encode()), root / file)
                    pending.append((file, modules[file]))
    return dict(sorted(modules.items()))


def _check_size(size: int, path: Path) -> None:
    if size > MOST_CODE_BYTES:
        raise BadInput(
            f"with {path}, the code is larger than the {MOST_CODE_BYTES >> 10} KiB that a run stores. "
            "Install the large part as a package on every node."
        )


def _imported_names(tree: ast.Module, importer: str) -> Iterator[list[str]]:
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                yield from (alias.name.split(".") for alias in node.names)
            case ast.ImportFrom():
                package = PurePosixPath(importer).parts[: -node.level] if node.level else ()
                module = node.module.split(".") if node.module else []
                yield from ([*package, *module, alias.name] for alias in node.names)
            case ast.Call(
                func=ast.Attribute(attr="import_module") | ast.Name(id="import_module" | "__import__"),
                args=[ast.Constant(value=str(name))],
            ) if re.fullmatch(r"[\w-]+(\.[\w-]+)*", name):
                yield name.split(".")


def _project_files(name: list[str], folders: list[Path]) -> list[tuple[Path, str]]:
    """What `import a.b.c` runs: each package on the way, and the module."""
    if name[0] == "forge_ray" or name[0] in sys.stdlib_module_names:
        return []
    stems = ["/".join(name[:depth]) for depth in range(1, len(name) + 1)]
    candidates = [file for stem in stems for file in (f"{stem}/__init__.py", f"{stem}.py")]
    for root in [*folders, *_roots_outside_installations(name[0])]:
        if found := [(root, file) for file in candidates if (root / file).is_file()]:
            return found
    return []


def _roots_outside_installations(top: str) -> list[Path]:
    """From PYTHONPATH or an editable install. Where pip puts packages, it also puts their metadata."""
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # a module that was made in memory
        return []
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    roots = [Path(place).parent for place in places if place]
    return [root for root in roots if not (root.name.endswith("-packages") or any(root.glob("*.dist-info")))]
