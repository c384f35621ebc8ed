"""Holds memsaver's data about each graph: the user's marks, and what the passes have done."""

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
    """The data for one graph. It refers to ops by name, so the user's ops need no changes."""

    kept: set[str] = field(default_factory=set)  # ops marked with `memsaver.keep`
    # For each op, the numbers of the `checkpointed` blocks around it, outermost first.
    blocks: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # Ops known to belong to the backward pass, whatever their names.
    backward: set[str] = field(default_factory=set)
    # The place in program order of ops that were added or moved: see `functions.position_of`.
    position: dict[str, tuple[int, ...]] = field(default_factory=dict)
    hidden: set[str] = field(default_factory=set)  # see `edit.hide`
    functions: dict[Hashable, Any] = field(default_factory=dict)  # see `function_named`
    # The graphs that ops were copied from. They are kept alive because they own things that an op
    # only refers to by name, such as a Python function.
    sources: set[tf.Graph] = field(default_factory=set)
    backward_pass: Any = None  # the latest backward pass that `lazy_gradient` has built here
    drawing_twins: dict[Hashable, Any] = field(default_factory=dict)  # see `drawing_twin`

    plan: Plan | None = None  # the latest plan made for this graph
    is_differentiating: bool = False  # `gradients` is building a backward pass that it will plan
    # The merged options of the step's `gradients` calls so far. It is set only while the whole step
    # is waiting to be planned at the end of its trace.
    asked: Request | None = None
    # The options and context of a `memsaver.plan` call, which `gradients` then uses.
    dry_run: tuple[Request, TraceContext] | None = None

    def ask(self, request: Request) -> None:
        self.asked = self.asked and self.asked.joined_with(request)


_BLOCK_NUMBERS = itertools.count()


def state_of(graph: tf.Graph) -> GraphState:
    """Return the graph's state, creating it on first use.

    The state is stored on the graph because it refers back to the graph. In a global table, even
    one with weak keys, neither would ever be freed.
    """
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
    """Give copied ops the block and backward-pass marks of their originals.

    `names` maps the name of each original to the name of its copy.
    """
    old, new = state_of(source), state_of(target)
    new.blocks.update({names[name]: blocks for name, blocks in old.blocks.items() if name in names})
    new.backward.update([names[name] for name in old.backward if name in names])
