"""The package's modules import one another in one direction only."""

import ast
import re
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "pallas_ops"
MODULES = sorted(PACKAGE.rglob("*.py"))

BASE = {"references", "runtime", "mosaic", "ffi"}
MAY_IMPORT = {
    "references": set(),
    "runtime": set(),
    "mosaic": {"runtime", "references"},
    "ffi": {"runtime"},
    "gemm": BASE | {"quant", "norm"},
    "moe": BASE | {"gemm", "quant", "norm"},
    "ternary": BASE | {"attention"},
}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_family_imports_only_what_lies_below_it():
    wrong = []
    for file in MODULES:
        part = file.relative_to(PACKAGE).parts[0]
        if file.parent != PACKAGE and part != "check" and file.name != "cases.py":
            used = {name.split(".")[1] for name in imports(file) if name.startswith("pallas_ops.")}
            wrong += [(file, other) for other in used - {part} - MAY_IMPORT.get(part, BASE)]
    assert not wrong


def test_the_examples_use_the_public_api_alone():
    files = (PACKAGE.parent / "examples").rglob("*.py")
    assert {x for file in files for x in imports(file) if "pallas_ops" in x} == {"pallas_ops"}


def test_private_names_of_jax_are_in_compat_alone():
    def is_private(name):
        return name.startswith("jax") and any(part.startswith("_") for part in name.split("."))

    users = {file.name for file in MODULES if any(map(is_private, imports(file)))}
    users |= {file.name for file in MODULES if re.search(r"\b_registers=", file.read_text())}
    assert users == {"compat.py"}


def test_an_init_file_defines_nothing():
    for file in PACKAGE.rglob("__init__.py"):
        nodes = ast.walk(ast.parse(file.read_text()))
        assert not any(isinstance(node, ast.FunctionDef | ast.ClassDef) for node in nodes), file
