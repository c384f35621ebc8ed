"""Runs a PyTorch function under splits that the test picks, and compares it with the plain run."""

import itertools
import warnings
from dataclasses import replace

import torch

import memsaver
from memsaver.planning.request import read_request
from memsaver.search.chunk_loop import Loop
from memsaver.search.split import Chunking
from memsaver.search.split_loops import Layout
from memsaver.torch import running
from memsaver.torch.calls import call_planned
from memsaver.torch.extract import graph_of
from memsaver.torch.planner import Planner
from memsaver.torch.rules import splittable_of
from memsaver.torch.splitting import LoopBuilder
from tests.helpers.axis_splits import axis_splits_of, extent_of
from tests.helpers.torch_steps import assert_equal

CPU = "CPU:0"


class ToldWhatToSplit(Planner):
    program = loops = None

    def for_step(self, program, weights=()):
        planned, self.program = super().for_step(program, weights), program
        if self.loops is None:
            return planned
        split = LoopBuilder(CPU, running.runnable, {}).with_loops(program, *self.loops)
        return replace(planned, runnable=running.runnable(split, graph_of(split, CPU), None))


class Case:
    """A function of no arguments that returns tensors, and the leaves that it reads."""

    def __init__(self, fn, leaves, tolerance=1e-4):
        self.fn, self.leaves, self.tolerance = fn, leaves, tolerance
        self.planner = ToldWhatToSplit(read_request("auto", None, None), announces=False)
        self.expect_again()

    def expect_again(self):
        """Take the plain results, as when an input has changed."""
        self.expected = self._results(self.fn)

    def _results(self, fn):
        torch.manual_seed(0)
        found = fn()
        found = found if isinstance(found, tuple | list) else [found]
        outputs = [each for each in found if isinstance(each, torch.Tensor)]
        drawn_next, gradients = torch.rand(2), []
        if heads := [each for each in outputs if each.requires_grad]:
            # Each element gets a weight of its own, so that one in the wrong place shows.
            weights = [torch.randn(head.shape, dtype=head.dtype) for head in heads]
            gradients = torch.autograd.grad(heads, self.leaves, weights, allow_unused=True)
        return [drawn_next, *(each.detach() for each in outputs), *gradients]

    def check(self, loops=None):
        self.planner.loops = loops
        with warnings.catch_warnings(action="ignore", category=memsaver.NothingSavedWarning):
            found = self._results(lambda: call_planned(self.fn, self.planner))
        assert_equal(found, self.expected, self.tolerance)

    def splittable(self):
        self.check()
        program = self.planner.program
        return program and splittable_of(program, graph_of(program, CPU), CPU)

    def check_each_rule(self):
        """Run each op alone as a loop, in every way that it offers. Returns the kinds that ran."""
        splittable, kinds = self.splittable(), set()
        for node in splittable.rules if splittable else ():
            outputs = splittable.graph.nodes[node].outputs
            for split in axis_splits_of(splittable, node):
                extent = extent_of(split)
                uneven = next(n for n in itertools.count(2) if extent % n) if extent > 2 else 1
                layout = Layout([Loop(splittable, extent, {node: split}, outputs, ())], {node})
                kinds.add(kind := self.planner.program.ops[node - 1].kind)
                try:
                    self.check((layout, [Chunking(uneven)]))
                except Exception as error:
                    error.add_note(f"in {kind}, split as {split}")
                    raise
        return kinds
