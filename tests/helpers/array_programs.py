"""A backend in miniature: programs of NumPy ops, with rules, that run whole or in loops."""

import math
import random

import numpy as np

from memsaver.core.graph import Graph, Node, Reason, Value
from memsaver.core.order import topological_order
from memsaver.machine.cuts import Cut
from memsaver.machine.labels import Combine, Rule
from memsaver.machine.splittable import Splittable


class Program:
    """Each node has one output, so a node and its value share a number."""

    def __init__(self):
        self.nodes, self.values, self.shapes, self.functions, self.rules = [], [], [], [], {}
        self.backward = False

    def add(self, function, inputs, shape, rule=None, *, work=None, view=False, **fields):
        index, size = len(self.nodes), math.prod(shape)
        seconds = 1e-11 * work if work else 0 if view else 3e-10 * size
        self.nodes.append(Node(tuple(inputs), (index,), seconds, backward=self.backward, **fields))
        is_input = fields.get("kept_because") is Reason.INPUT
        self.values.append(Value(0, inputs[0]) if view else Value(0 if is_input else 4 * size))
        self.shapes.append(tuple(shape))
        self.functions.append(function)
        if rule:
            self.rules[index] = rule
        return index

    def input(self, *shape):
        seed = len(self.nodes)

        def draw():
            return np.random.default_rng(seed).normal(size=shape)

        return self.add(draw, (), shape, kept_because=Reason.INPUT)

    def einsum(self, equation, *inputs):
        operands, result = equation.split("->")
        operands = operands.split(",")
        pairs = zip(operands, inputs, strict=True)
        sizes = {k: n for labels, v in pairs for k, n in zip(labels, self.shapes[v], strict=True)}
        return self.add(
            lambda *arrays: np.einsum(equation, *arrays),
            inputs,
            [sizes[label] for label in result],
            Rule(tuple(map(tuple, operands)), (tuple(result),), Combine.SUM),
            work=2 * math.prod(sizes.values()),
            expensive=len(inputs) > 1,
        )

    def each(self, function, *inputs, **fields):
        shape = np.broadcast_shapes(*(self.shapes[value] for value in inputs))

        def labels(own):
            return tuple(axis if own[axis] > 1 else None for axis in range(-len(own), 0))

        rule = Rule(tuple(labels(self.shapes[value]) for value in inputs), (labels(shape),))
        return self.add(function, inputs, shape, rule, **fields)

    def reduce(self, value, axis, combine=Combine.SUM):
        shape, function = list(self.shapes[value]), {Combine.SUM: np.sum, Combine.MAX: np.max}
        labels = tuple(a if size > 1 else None for a, size in enumerate(shape))
        shape[axis] = 1
        rule = Rule((labels,), ((*labels[:axis], None, *labels[axis + 1 :]),), combine)
        return self.add(lambda a: function[combine](a, axis, keepdims=True), [value], shape, rule)

    def reshape(self, value, *shape):
        return self.add(None, [value], shape, Rule(reshapes=True), view=True)

    def opaque(self, value):
        return self.add(np.flip, [value], self.shapes[value])

    def splittable(self, results):
        graph = Graph(tuple(self.nodes), tuple(self.values), tuple(results))
        return Splittable(graph, self.rules, self.shapes, [4] * len(self.values))

    def run(self, results, layout=None, chunks=()):
        """Whole, or as `memsaver.search.splitting` tells a backend to."""
        loops, gone = (layout.loops, layout.replaced) if layout else ([], ())
        tasks = [*(i for i in range(len(self.nodes)) if i not in gone), *range(-len(loops), 0)]
        place = {task: at for at, task in enumerate(tasks)}
        for task in range(-len(loops), 0):
            place.update(
                dict.fromkeys((*loops[task].outputs, *loops[task].stands_for), place[task])
            )
        parts = [loops[task] if task < 0 else self.nodes[task] for task in tasks]
        order = topological_order([[place[v] for v in (*p.inputs, *p.after)] for p in parts])
        assert len(order) == len(tasks)
        whole = {}
        for task in (tasks[at] for at in order):
            if task < 0:
                self._run_loop(loops[task], chunks[task], whole)
            else:
                inputs = [whole[value] for value in self.nodes[task].inputs]
                whole[task] = self._apply(task, inputs, self.shapes[task])
        return [whole[value] for value in results]

    def _apply(self, index, inputs, shape):
        function = self.functions[index]
        return function(*inputs) if function else inputs[0].reshape(shape)

    def _run_loop(self, loop, chunk, whole):
        found = {}
        for start in range(0, loop.extent, chunk):

            def where(value, cut, start=start):
                indices = np.arange(self.shapes[value][cut.axis])
                part = indices.reshape(cut.groups, loop.extent, -1)[:, start : start + chunk]
                return (slice(None),) * cut.axis + (part.ravel(),)

            own = {}
            for index, axis_split in loop.axis_splits.items():
                inputs = [
                    own[v] if loop.is_inside(v, cut) else whole[v][where(v, cut) if cut else ...]
                    for v, cut in zip(self.nodes[index].inputs, axis_split.inputs, strict=True)
                ]
                shape, (made,) = list(self.shapes[index]), axis_split.outputs
                if isinstance(made, Cut):
                    shape[made.axis] = len(where(index, made)[-1])
                own[index] = self._apply(index, inputs, shape)
                assert own[index].shape == tuple(shape)
            for value in loop.outputs:
                if isinstance(made := loop.made_as(value), Cut):
                    found.setdefault(value, np.full(self.shapes[value], np.nan))
                    found[value][where(value, made)] = own[value]
                else:
                    combine = np.add if made is Combine.SUM else np.maximum
                    found[value] = combine(found[value], own[value]) if start else own[value]
        whole.update(found)


def random_program(seed):
    """Products, reductions, reshapes and ops with no rule, on axes that are easy to confuse."""
    draw, program = random.Random(seed), Program()
    pool = [program.input(*draw.choices([2, 3, 4, 6], k=3)) for _ in range(2)]
    for _ in range(draw.randint(4, 24)):
        value = draw.choice(pool[-4:])
        shape = program.shapes[value]
        labels, axis = "abcd"[: len(shape)], draw.randrange(len(shape))
        kind = draw.choice(["each"] * 3 + ["product", "reduce", "reshape"] * 2 + ["turn", "opaque"])
        if kind == "each":
            partners = [v for v in pool if _broadcasts(program.shapes[v], shape)]
            after = (draw.choice(pool),) if draw.random() < 0.1 else ()
            pool.append(program.each(_mix, value, draw.choice(partners), after=after))
        elif kind == "product":
            fitting = [v for v in pool if program.shapes[v][:-1] == (shape[axis],)]
            other = draw.choice([*fitting, program.input(shape[axis], draw.choice([2, 5, 6]))])
            result = labels.replace(labels[axis], "z")
            pool.append(program.einsum(f"{labels},{labels[axis]}z->{result}", value, other))
        elif kind == "reduce":
            reduced = program.reduce(value, axis, draw.choice([Combine.SUM, Combine.MAX]))
            pool += [reduced, program.each(_mix, value, reduced)]
        elif kind == "reshape":
            size, sizes = math.prod(shape), []
            for _ in range(draw.randint(1, 3)):
                sizes.append(draw.choice([d for d in range(1, 13) if size % d == 0]))
                size //= sizes[-1]
            pool.append(program.reshape(value, *sizes, size))
        elif kind == "turn":
            result = "".join(draw.sample(labels, len(labels)))
            pool.append(program.einsum(f"{labels}->{result}", value))
        else:
            pool.append(program.opaque(value))
    return program, sorted({pool[-1], *draw.sample(pool, 2)})


def _mix(a, b):
    return np.sin(a + 2 * b)


def _broadcasts(small, large):
    return len(small) == len(large) and all(a in (1, b) for a, b in zip(small, large, strict=True))
