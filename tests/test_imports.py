"""The source layout: import direction, package sizes, and what a command imports at run time."""

import ast
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

from finecut.surgery.ban import ban
from finecut.surgery.selection.selectors import Selectors

ROOT = Path(__file__).parent.parent
ALLOWED_IMPORTS = {
    "formats": set(),
    "runtime": {"formats"},
    "surgery": {"formats", "runtime"},
    "audit": {"formats", "runtime"},
    "recipes": {"formats", "runtime"},
    "api": {"formats", "runtime", "surgery", "audit", "recipes"},
    "cli": {"formats", "runtime", "surgery", "audit", "recipes", "api"},
}
SOURCE_FILES = [file for package in ALLOWED_IMPORTS for file in (ROOT / package).rglob("*.py")]
MAX_MODULES_PER_DIRECTORY = 15


def list_imported_packages(source):
    """Return the top-level directories that `source` imports. `finecut` itself is api/."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would bypass this check"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    children = {f"{name}.".split(".")[1] for name in names if name.split(".")[0] == "finecut"}
    return {child if child in ALLOWED_IMPORTS else "api" for child in children}


def find_imports_in_functions(source):
    """Return the line number of each import statement inside a function."""
    return {
        node.lineno
        for function in ast.walk(ast.parse(source))
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Import | ast.ImportFrom)
    }


def test_every_form_of_import_is_detected():
    source = "import finecut.cli\nif 1:\n from finecut import audit\nfrom finecut.surgery import x"
    assert list_imported_packages(source) == {"cli", "audit", "surgery"}
    for source in ("import finecut", "lazy from finecut import ban", "import finecut.module"):
        assert list_imported_packages(source) == {"api"}
    assert find_imports_in_functions("import a\nclass B:\n def c():\n  if 1: import d") == {4}


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_package_imports_only_lower_layers(package):
    for file in (ROOT / package).rglob("*.py"):
        assert list_imported_packages(file.read_text()) <= {package, *ALLOWED_IMPORTS[package]}, (
            file
        )


def test_commands_do_not_import_each_other():
    for file in (ROOT / "cli/commands").glob("*.py"):
        assert "finecut.cli.commands" not in file.read_text(), file


def test_no_function_contains_an_import():
    locations = [
        f"{file.relative_to(ROOT)}:{line_number}"
        for file in SOURCE_FILES
        for line_number in find_imports_in_functions(file.read_text())
    ]
    assert not locations, "use `lazy import` at the top of the module"


def test_no_directory_exceeds_the_module_limit():
    module_counts = Counter(file.parent for file in SOURCE_FILES if file.name != "__init__.py")
    directory, module_count = module_counts.most_common(1)[0]
    assert module_count <= MAX_MODULES_PER_DIRECTORY, directory


def test_wheel_includes_every_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    directories = {file.parent.relative_to(ROOT) for file in SOURCE_FILES}
    expected = {".".join(["finecut", *path.parts]).replace(".api", "") for path in directories}
    assert set(project["tool"]["setuptools"]["packages"]) == expected


def list_loaded_modules(*arguments):
    """Run a command in a new process, and return the names of the modules that it imports."""
    program = "from finecut.cli.main import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", program, *map(str, arguments)]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    return {line.split("|")[-1].strip() for line in lines}


def test_help_and_file_audits_import_no_inference_engine(model_directory, tmp_path):
    ban(model_directory, Selectors(ids=[5]), tmp_path / "out")
    heavy_modules = {
        *("mlx", "mlx.core", "transformers", "llama_cpp"),
        *("finecut.surgery", "finecut.recipes"),
    }
    assert not list_loaded_modules("--help") & {*heavy_modules, "numpy", "rich"}
    for command in ("diff", "verify"):
        modules = list_loaded_modules("audit", command, model_directory, tmp_path / "out")
        assert f"finecut.audit.{command}" in modules
        assert not modules & heavy_modules
