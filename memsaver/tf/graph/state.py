"""All that memsaver knows of a graph: the user's marks, and what its own passes have done."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from memsaver.planning import Plan
from memsaver.planning.request import Request
from memsaver.tf.graph.trace_context import TraceContext
from memsaver.tf.private import op_facts


@dataclass
class GraphState:
    """Ops are held by name, so that the user's own stay as they are."""

    kept: set[str] = field(default_factory=set)
    blocks: dict[str, tuple[int, ...]] = field(default_factory=dict)  # outermost block first
    backward: set[str] = field(default_factory=set)
    position: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of ops that replace others
    hidden: set[str] = field(default_factory=set)  # see `edit.hide`
    functions: dict[Hashable, Any] = field(default_factory=dict)  # see `function_named`
    # Graphs that ops were copied from. They own what an op only names, such as a Python function.
    sources: set[tf.Graph] = field(default_factory=set)
    backward_pass: Any = None  # the latest that `lazy_gradient` has built here

    plan: Plan | None = None  # the latest that was made
    is_differentiating: bool = False  # `gradients` is building a backward pass that it will plan
    # While the whole step awaits its plan: what its calls of `gradients` have asked for so far.
    asked: Request | None = None
    dry_run: tuple[Request, TraceContext] | None = None  # of `plan`, which `gradients` is to follow

    def ask(self, request: Request) -> None:
        self.asked = self.asked and self.asked.joined_with(request)


_BLOCK_NUMBERS = itertools.count()


def state_of(graph: tf.Graph) -> GraphState:
    """It lives on the graph, as it refers to the graph: in a table neither would ever be freed."""
    if (state := getattr(graph, "memsaver_state", None)) is None:
        state = graph.memsaver_state = GraphState()
    return state


def new_block_number() -> int:
    return next(_BLOCK_NUMBERS)


@contextlib.contextmanager
def block(graph: tf.Graph) -> Iterator[None]:
    """Mark the ops made inside as one `checkpointed` block."""
    first = op_facts.op_count(graph)
    yield
    blocks, number = state_of(graph).blocks, new_block_number()
    for op in op_facts.ops_since(graph, first):
        blocks[op.name] = (number, *blocks.get(op.name, ()))


def carry_marks(source: tf.Graph, target: tf.Graph, names: Mapping[str, str]) -> None:
    """Give copies the blocks and the pass of their originals. `names` maps the one to the other."""
    old, new = state_of(source), state_of(target)
    new.blocks.update({names[name]: blocks for name, blocks in old.blocks.items() if name in names})
    new.backward.update([names[name] for name in old.backward if name in names])
