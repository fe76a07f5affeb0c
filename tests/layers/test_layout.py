"""The shape of the layers' code: small folders, no circles, a short way to each kernel, and one binding."""

import ast
import graphlib
import re
import traceback
from collections import Counter
from pathlib import Path

import pytest
import torch

import translution
from translution.ops import library
from translution.ops.kernel import bind

PACKAGE = Path(translution.__file__).parent
FILES = sorted(path for folder in ("layers", "ops", "geometry", "interop") for path in (PACKAGE / folder).rglob("*.py"))
ARCHITECTURE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(encoding="utf-8")


def module_of(path):
    return ".".join(["translution", *path.relative_to(PACKAGE).with_suffix("").parts]).removesuffix(".__init__")


def imports_of(path, modules):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            yield name if name in modules else name.rpartition(".")[0]


def test_no_folder_has_over_15_files():
    counts = Counter(path.parent for path in PACKAGE.rglob("*.py") if path.name != "__init__.py")
    assert len(counts) > 8 and max(counts.values()) <= 15, counts


def test_imports_form_no_circle_and_point_one_way():
    modules = {module_of(path): path for path in FILES}
    graph = {name: {*imports_of(path, modules)} & modules.keys() for name, path in modules.items()}
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(modules)  # it raises on a circle
    level = ["geometry", "ops", "layers", "interop"].index
    backwards = [(a, b) for a in graph for b in graph[a] if level(b.split(".")[1]) > level(a.split(".")[1])]
    assert not backwards


def test_the_packages_folders_form_no_circle():
    graph = {}
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        found = re.findall(r"^from translution\.(\w+)", path.read_text(encoding="utf-8"), re.MULTILINE)
        graph.setdefault(own, set()).update({*found} - {own})
    order = [*graphlib.TopologicalSorter(graph).static_order()]  # it raises on a circle
    assert order.index("layers") < order.index("models") < order.index("data") < order.index("training")


def test_only_the_binding_defines_derivatives():
    pattern = r"autograd\.Function|torch\.library"
    assert [path.name for path in FILES if re.search(pattern, path.read_text(encoding="utf-8"))] == ["kernel.py"]


@pytest.mark.parametrize("name", ["Translution", "AlphaTranslution", "DepthwiseTranslution", "PointTranslution"])
def test_the_manual_lists_the_files_between_forward_and_the_kernels(name, monkeypatch, threads):
    crossed, kernels = set(), library.kernels()

    class Watched:
        def __getattr__(self, name):
            files = [Path(frame.filename) for frame in traceback.extract_stack()]
            crossed.update(file.relative_to(PACKAGE).as_posix() for file in files if file.is_relative_to(PACKAGE))
            return getattr(kernels, name)

    threads(1)
    monkeypatch.setattr(library, "kernels", Watched)
    inputs = (torch.randn(9, 8), torch.rand(9, 3)) if name == "PointTranslution" else (torch.randn(2, 9, 8),)
    getattr(translution, name)(8, 2, 9)(*inputs).sum().backward()
    (row,) = re.findall(rf"^\| `{name}` \|(.*)", ARCHITECTURE, re.MULTILINE)
    assert set(re.findall(r"`(\S+\.py)`", row)) == crossed and len(crossed) <= 6


def test_one_call_binds_a_new_kernel_to_all_of_pytorch():
    """NumPy stands for the C++: PyTorch can look into neither."""
    ran = []

    def forward(memo, x, power):
        ran.append("forward")
        return (torch.from_numpy(x.detach().numpy() ** power),)

    def backward(memo, grads, x, power):
        ran.append("backward")
        return (torch.from_numpy(grads[0].numpy() * power * x.detach().numpy() ** (power - 1)),)

    kernel, x = bind(1, forward, backward, lambda x, power: (x**power,)), torch.randn(5, requires_grad=True)

    def total(x):
        return kernel(x, 3)[0].sum()

    torch.testing.assert_close(torch.autograd.grad(total(x), x)[0], 3 * x**2)
    assert ran == ["forward", "backward"]
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(total))(x), 3 * x**2)
    torch.testing.assert_close(torch.compile(total, fullgraph=True, backend="eager")(x), (x**3).sum())
    assert ran == ["forward", "backward"]
    torch.testing.assert_close(torch.autograd.functional.hessian(total, x), torch.diag(6 * x))
