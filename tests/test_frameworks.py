"""memsaver with no framework installed."""

import subprocess
import sys

import memsaver
from tests.helpers import ROOT

WITHOUT_FRAMEWORKS = """
import sys
from importlib.machinery import PathFinder

class Hiding(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        is_hidden = name in ("tensorflow", "jax", "keras", "tf_keras", "torch")
        return None if is_hidden else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
import pydoc
import memsaver
from memsaver import cli

assert "checkpoint_model" in pydoc.render_doc(memsaver)
for call in sys.argv[1:]:
    try:
        print(eval(call))
    except ImportError as error:
        print(error)
"""
TENSORFLOW, JAX = 'pip install "memsaver[tensorflow]"', 'pip install "memsaver[jax]"'
TORCH = 'pip install "memsaver[torch]"'


def test_a_call_says_which_line_to_run():
    endings = {
        "memsaver.function(abs)": TENSORFLOW,
        "memsaver.gradients(1, 2)": TENSORFLOW,
        "memsaver.linearize": TENSORFLOW,
        "memsaver.jax.jit(abs)": JAX,
        "memsaver.torch.compile(abs)": TORCH,
        "memsaver.plan(abs, 1)": f"{TENSORFLOW} or {JAX} or {TORCH}",
        "memsaver.measure(abs, 1)": f"{TENSORFLOW} or {JAX} or {TORCH}",
        "memsaver.commands.plan('ResNet50')": f"{TENSORFLOW} or {JAX} or {TORCH}",
    }
    command = [sys.executable, "-c", WITHOUT_FRAMEWORKS, *endings, "cli.main(['plan', 'ResNet50'])"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    *messages, status = done.stdout.splitlines()
    assert [message.partition(". Run ")[2] for message in messages] == list(endings.values())
    assert status == "1" and f"{TENSORFLOW} or {JAX}" in done.stderr


def test_the_version_is_the_newest_in_the_changelog():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert changelog.partition("\n## ")[2].split()[0] == memsaver.__version__
