"""Imports run one way, private names stay in one package, and `import shunter` loads nothing heavy."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shunter

ROOT = Path(__file__).parents[1]
ORDER = ["runtime", "layers", "launch"]


def imports_of(folder):
    """Each file with every dotted name that it imports, inside functions too."""
    for path in sorted(ROOT.glob(f"{folder}/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((str(path.relative_to(ROOT)), prefix + alias.name) for alias in node.names)


@pytest.mark.parametrize("folder", ORDER[:-1])
def test_no_folder_imports_one_above_it(folder):
    above = tuple(f"shunter.{name}" for name in ORDER[ORDER.index(folder) + 1 :])
    if folder == "runtime":
        above += ("shunter.ops", "shunter.nnx", "shunter.linen")
    assert [found for found in imports_of(folder) if found[1].startswith(above)] == []


@pytest.mark.parametrize("folder", ["launch/train", "launch/data"])
def test_the_trainer_uses_public_names_alone(folder):
    inner = ("shunter.runtime", "shunter.layers")
    used = [found for found in imports_of(folder) if found[1].startswith(inner)]
    # The table of mesh axes only spells out names that the manual gives, and `storage` only writes files.
    allowed = ("shunter.runtime.sharding.axes.", "shunter.runtime.storage.")
    assert [found for found in used if not f"{found[1]}.".startswith(allowed)] == []


def test_private_names_of_jax_and_flax_stay_in_one_package():
    files = {
        path
        for folder in ORDER
        for path, name in imports_of(folder)
        if name.startswith(("jax", "flax", "optax", "orbax")) and "._" in name
    }
    assert {Path(file).parts[:2] for file in files} == {("runtime", "private_api")}


def loaded_by(code):
    script = f"{code}\nimport sys; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return set(result.stdout.split())


def test_importing_shunter_and_its_help_load_nothing_heavy():
    code = (
        "import contextlib, shunter.launch.cli.main\n"
        "with contextlib.suppress(SystemExit), contextlib.redirect_stdout(None):\n"
        "    shunter.launch.cli.main.main(['--help'])"
    )
    assert loaded_by(code) & {"jax", "flax", "numpy", "torch", "cutlass"} == set()


def test_no_public_name_starts_a_backend_or_needs_an_extra():
    code = (
        "from shunter import *\n"
        "from shunter.runtime.private_api import backends_have_started\n"
        "assert not backends_have_started()"
    )
    assert loaded_by(code) & {"torch", "cutlass", "libtpu"} == set()


def test_the_trainer_starts_without_the_readers_of_other_formats():
    code = "import sys; sys.modules.update(zstandard=None, pyarrow=None); import shunter.launch.train.job"
    assert "shunter.launch.data.files" in loaded_by(code)


def test_each_public_name_is_found_where_type_checkers_look_for_it():
    source = (ROOT / "shunter/__init__.py").read_text("utf-8")
    imported = {}
    exec("\n".join(re.findall(r"^    (from shunter.*)", source, re.MULTILINE)), {}, imported)
    assert {name: getattr(shunter, name) for name in shunter.__all__} == imported
    assert dir(shunter) == sorted(imported)
