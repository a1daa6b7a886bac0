"""The package as it is installed."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys

import pytest
import torch
from harness import CAPTURE, ROOT

from lightning_megatrain.patches import Patch

PACKAGE = ROOT / "lightning_megatrain"
LEVELS = [
    "torch_internals patches units",
    "kernels",
    "memory",
    "files config",
    "planning",
    "tensors",
    "matmul",
    "rows",
    "engine",
    "proxy",
    "models optim",
    "distributed",
    "estimates",
    "runtime",
    "plugins",
    "cli __init__",
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names.split()}
TREES = {path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}

# Pretends, once torch and Lightning are loaded, to be a system that is not Linux.
TRAIN = """
import os, sys, torch, torch._dynamo, lightning as L, pytorch_lightning, numba, psutil, mmap
from lightning.pytorch.demos.boring_classes import BoringModel
sys.modules["resource"] = None
for name in [name for name in dir(mmap) if name.startswith(("MAP_", "MADV_", "PROT_"))]:
    delattr(mmap, name)
del os.sched_getaffinity, os.fork
import lightning_megatrain
from lightning_megatrain.memory import system
system.sys = type("Elsewhere", (), {"platform": "win32"})
assert lightning_megatrain.__file__.startswith(sys.argv[1])

class Model(BoringModel):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

model = Model()
before = model.layer.weight.clone()
L.Trainer(strategy="megatrain", accelerator="cpu", max_steps=2, barebones=True).fit(model)
assert not torch.equal(before, model.layer.weight)
"""


@pytest.mark.thorough
def test_the_built_package_trains_outside_the_checkout_without_linux_calls(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(PACKAGE, source / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = ["install", "--no-deps", "--no-index", "--no-build-isolation", "--target", target, source]
    built = subprocess.run([sys.executable, "-m", "pip", *install], **CAPTURE)
    assert built.returncode == 0, built.stderr
    trained = subprocess.run([sys.executable, "-c", TRAIN, target], cwd=target, **CAPTURE)
    assert trained.returncode == 0, trained.stderr


def nodes(*kinds):
    return [(file, node) for file, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kinds)]


def our_imports():
    """Also those inside functions and under ``TYPE_CHECKING``."""
    for file, node in nodes(ast.ImportFrom):
        if node.level:
            module = (*file[: -node.level], *(node.module.split(".") if node.module else ()))
            yield from ((file, module if module in TREES else (*module, alias.name)) for alias in node.names)


def foreign_imports():
    for file, node in nodes(ast.Import, ast.ImportFrom):
        if not getattr(node, "level", 0):
            yield from ((file, f"{getattr(node, 'module', '')}.{alias.name}".strip(".")) for alias in node.names)


def test_imports_point_down_and_make_no_circle():
    graph = graphlib.TopologicalSorter()
    for file, module in our_imports():
        assert LEVEL[module[0]] <= LEVEL[file[0]], (file, module)
        graph.add(file, module)
    assert len(list(graph.static_order())) > 100


def test_only_the_plugins_and_the_commands_know_lightning():
    for file, name in foreign_imports():
        assert "lightning" not in name or file[0] in ("plugins", "cli"), (file, name)


def test_the_optional_libraries_are_not_imported_with_the_package():
    for file, tree in TREES.items():
        for node in filter(lambda node: isinstance(node, ast.Import | ast.ImportFrom), tree.body):
            assert not re.match(r"(from|import) (transformers|peft)\b", ast.unparse(node)), file


def test_no_callback_can_be_assigned_from_outside():
    """In the parts that train. A job's ``work`` is its content."""
    methods = {node.name for _, node in nodes(ast.FunctionDef) if not node.decorator_list}
    for file, node in nodes(ast.Assign, ast.AnnAssign):
        for target in getattr(node, "targets", None) or [node.target]:
            if file[0] in ("cli", "estimates") or not isinstance(target, ast.Attribute) or target.attr == "work":
                continue
            if ast.unparse(target.value) == "self":
                annotation = ast.unparse(getattr(node, "annotation", target))
                assert target.attr.startswith("_") or not annotation.startswith("Callable"), (file, node.lineno)
            else:
                is_method = isinstance(node.value, ast.Attribute) and node.value.attr in methods
                is_function = ast.unparse(node.value).startswith(("lambda", "functools.partial"))
                assert not (is_method or is_function), (file, node.lineno)


def test_private_names_of_torch_are_in_one_module():
    owners = torch.Tensor, torch.nn.Module(), torch.optim.SGD([torch.zeros(1)]), torch.amp.GradScaler(enabled=False)
    private = {name for owner in owners for name in dir(owner) if re.match("_[a-z]", name)}
    ours = {node.attr for _, node in nodes(ast.Attribute) if ast.unparse(node.value) == "self"}
    for file, node in nodes(ast.Attribute):
        is_torchs = node.attr in private - ours or re.match(r"(torch|dist|nn|F)(\.\w+)*\._[a-zA-Z]", ast.unparse(node))
        assert not is_torchs or file == ("torch_internals",), (file, ast.unparse(node))
    for file, name in foreign_imports():
        assert not (name.startswith("torch.") and "._" in name) or file == ("torch_internals",), (file, name)


def test_each_patch_is_in_one_file_and_in_the_manual():
    libraries = {(file, alias.asname or alias.name) for file, node in nodes(ast.Import) for alias in node.names}
    for file, node in nodes(ast.ImportFrom):
        libraries.update((file, alias.name) for alias in node.names if not node.level)
    changed = [(file, node.value) for file, node in nodes(ast.Attribute) if isinstance(node.ctx, ast.Store)]
    changed += [
        (file, node.args[0]) for file, node in nodes(ast.Call) if ast.unparse(node.func) in ("setattr", "replaced")
    ]
    for file, owner in changed:
        is_library = (file, ast.unparse(owner).partition(".")[0]) in libraries and not isinstance(owner, ast.Call)
        assert not is_library or file[0] in ("patches", "cli"), (file, ast.unparse(owner))
    manual = (ROOT / "docs" / "how-it-works.md").read_text().partition("## What is patched")[2]
    assert [patch for patch in Patch if f"{patch.value.partition(':')[2]}`" not in manual] == []


def test_the_manual_follows_a_step_through_ten_files_that_exist():
    walk = (ROOT / "docs" / "how-it-works.md").read_text().partition("## One step")[2].partition("\n## ")[0]
    files = set(re.findall(r"`([\w/]+\.py)`", walk))
    assert len(files) == 10 and all((PACKAGE / file).exists() for file in files)


def test_each_class_of_the_engine_says_what_it_is():
    for file, node in nodes(ast.ClassDef):
        if file[0] in ("runtime", "engine", "proxy", "optim", "memory", "distributed") and not node.name.startswith(
            "_"
        ):
            assert ast.get_docstring(node) or node.name.endswith(("State", "Error")), (file, node.name)
