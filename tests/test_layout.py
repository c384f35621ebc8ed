import ast
import re
from pathlib import Path

import networkx as nx
import pytest

import memsaver
from tests.helpers import ROOT

PACKAGE = Path(memsaver.__file__).parent
NEUTRAL = ["frameworks", "core", "machine", "search", "records", "report", "planning", "xla"]
TENSORFLOW = ["runtime", "private", "graph", "analysis", "passes", "loops", "splitting"]
TENSORFLOW += ["blocks", "api"]
PUBLIC = ["linearize", "compat", "commands", "cli", "__main__"]
# A module may import from its own entry and from those before it.
BACKENDS = [*(f"tf.{part}" for part in TENSORFLOW), "jax", "torch"]
LAYERS = [*NEUTRAL, *BACKENDS, "keras", "dispatch", "tools", *PUBLIC]
FRAMEWORKS = {"tensorflow", "keras", "tf_keras", "jax", "torch"}
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
    if path not in (PACKAGE / "__init__.py", PACKAGE / "tf" / "__init__.py")
}


def imports(module):
    """Wherever they stand: inside a function and under `TYPE_CHECKING` too."""
    for node in ast.walk(ast.parse(SOURCES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(module):
    names = [n.removeprefix("memsaver.") for n in imports(module) if n.startswith("memsaver.")]
    return {name if name in SOURCES else name.rpartition(".")[0] for name in names}


def height(module):
    layer = module if SOURCES[module].name == "__init__.py" else module.rpartition(".")[0] or module
    assert layer in LAYERS, f"{layer} is new: add it to LAYERS and to docs/how-it-works.md"
    return LAYERS.index(layer)


@pytest.mark.parametrize("module", SOURCES)
def test_imports_point_up_the_layers(module):
    own = height(module)
    assert [name for name in own_imports(module) if height(name) > own] == []
    if own < len(NEUTRAL):
        assert FRAMEWORKS.isdisjoint(name.partition(".")[0] for name in imports(module))


@pytest.mark.parametrize("backend", ["tf", "jax", "torch"])
def test_backends_do_not_import_each_other(backend):
    packages = {"tf": "tensorflow", "jax": "jax", "torch": "torch"}
    del packages[backend]
    others = (*packages.values(), *(f"memsaver.{folder}" for folder in packages))
    modules = [module for module in SOURCES if module.partition(".")[0] == backend]
    assert modules
    assert [name for module in modules for name in imports(module) if name.startswith(others)] == []


def test_imports_form_no_circle():
    graph = nx.DiGraph((module, name) for module in SOURCES for name in own_imports(module))
    assert [part for part in nx.strongly_connected_components(graph) if len(part) > 1] == []


@pytest.mark.parametrize(
    ("private", "home"),
    [
        (r"tensorflow\.(python|compiler|core)|tf\.__internal__", "tf.private"),
        (r"keras\.src", "keras.private"),
        (r"jax\._src|\._(params|meta_tys_flat|jit_info)\b", "jax.private"),
        (r"torch(\.\w+)*\._[a-zA-Z]", "torch.private"),
    ],
)
def test_private_names_of_a_framework_are_in_one_place(private, home):
    users = [m for m, path in SOURCES.items() if re.search(private, path.read_text("utf-8"))]
    assert users
    assert [module for module in users if not module.startswith(home)] == []


def test_messages_of_the_shared_code_name_no_framework():
    shared = [
        m for m in SOURCES if m.partition(".")[0] in ("core", "machine", "search", "planning")
    ]
    for module in shared:
        tree = ast.parse(SOURCES[module].read_text(encoding="utf-8"))
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        constants = {node for node in ast.walk(tree) if isinstance(node, ast.Constant)} - docstrings
        text = " ".join(str(node.value) for node in constants)
        assert re.findall(r"TensorFlow|JAX|PyTorch|XLA|oneDNN|\btf\.", text) == [], module


def test_folders_of_tests_mirror_the_package():
    tests = ROOT / "tests"
    folders = {path.parent.relative_to(tests) for path in tests.rglob("test_*.py")}
    folders.discard(Path("libraries"))  # it tests other packages with memsaver
    assert [folder for folder in folders if not (PACKAGE / folder).is_dir()] == []


def test_every_public_name_loads():
    assert all(getattr(memsaver, name) for name in memsaver.__all__)
