"""Planning a whole step, which is compiled into an executable of its own: `memsaver.jax.jit`."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from memsaver.jax import compiler, devices, private, shards
from memsaver.jax.backend import ProgramBackend
from memsaver.jax.derivatives import Function, is_reference, run_with_plain_derivatives
from memsaver.jax.extract import CompileContext
from memsaver.jax.judge import Judge
from memsaver.jax.program import Program, flatten
from memsaver.jax.traced import SIZES_ARE_SYMBOLIC, Options, call_planned, inside_a_plan
from memsaver.planning import Decision, Plan, decide
from memsaver.planning.conditions import while_planning
from memsaver.planning.request import NO_LEEWAY, Leeway, Request
from memsaver.planning.sizes import Shape, for_a_smaller_batch, is_within


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Label:
    """Says which plan a call has run. The router returns it beside the call's results."""

    plan: Plan | None


class PlannedJit:
    """A `jax.jit` under a plan. Each trace is planned once for each set of shardings."""

    def __init__(
        self,
        fn: Callable[..., Any],
        request: Request,
        keywords: dict[str, Any],
        shared: Options | None = None,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.request, self.keywords = fn, request, keywords
        self._memsaver_jax = options = shared or Options(request)
        self._plain: Any = jax.jit(fn, **keywords)
        self._planned: dict[tuple, tuple[Any, _Label]] = {}
        self._largest: tuple[list[Shape], Plan] | None = None
        self._router = self._new_router()

        @functools.wraps(fn)
        def as_a_part(*args: Any, **kwargs: Any) -> Any:
            return call_planned(functools.partial(fn, *args, **kwargs), options)

        self._as_a_part: Any = jax.jit(as_a_part, **keywords)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if private.is_tracing() or private.is_jit_disabled():
            return self._as_a_part(*args, **kwargs)
        label, results = self._router(*args, **kwargs)
        self._memsaver_jax.latest_plan = label.plan
        return results

    def __deepcopy__(self, memo: dict[int, Any]) -> "PlannedJit":
        """Return `self`. A copy of a `jax.jit` also shares its function and its executables."""
        return self

    @property
    def latest_plan(self) -> Plan | None:
        return self._memsaver_jax.latest_plan

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        if private.is_tracing():
            return self._as_a_part.trace(*args, **kwargs)
        jitted, label = self._jitted(args, kwargs)
        self._memsaver_jax.latest_plan = label.plan
        return jitted.trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace_plain(*args, **kwargs).out_info

    def clear_cache(self) -> None:
        self._planned.clear()
        self._largest, self._router = None, self._new_router()
        self._plain.clear_cache()
        self._as_a_part.clear_cache()

    def trace_plain(self, /, *args: Any, **kwargs: Any) -> Any:
        with inside_a_plan(True):
            return self._plain.trace(*args, **kwargs)

    def plan(self, args: tuple, request: Request, device: str | None = None) -> Plan:
        """Return a plan for these arguments, without applying it.

        XLA checks the plan only if `device` is on the platform that the step would run on here.
        """
        traced = self.trace_plain(*args)
        if (program := flatten(traced.jaxpr)).has_symbolic_sizes:
            raise ValueError("JAX plans for known sizes: give a number for each symbolic one")
        return self._decided(traced, program, args, {}, request, NO_LEEWAY, device)[0].plan

    def _new_router(self) -> Any:
        # A strong reference would keep the executables until the next garbage collection.
        choose: Any = weakref.WeakMethod(self._jitted)
        return private.router(self._plain, lambda args, kwargs: choose()(args, kwargs))

    def _jitted(self, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, _Label]:
        traced = self.trace_plain(*args, **kwargs)  # from JAX's cache, after the first time
        key = (traced.jaxpr, private.input_shardings(traced))
        if key not in self._planned:
            self._planned[key] = self._plan_and_jit(traced, args, kwargs)
        return self._planned[key]

    @while_planning()
    def _plan_and_jit(self, traced: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, _Label]:
        """Plan a new trace, and return the `jax.jit` that runs it, with its label.

        A short last batch is planned with the full batch's budget, if there is one, and its label
        reports the plan of the full batch. A trace with symbolic sizes runs plain, with a warning.
        """
        if (program := flatten(traced.jaxpr)).has_symbolic_sizes:
            self._memsaver_jax.notices.runs_plain(SIZES_ARE_SYMBOLIC)
            return self._jit_of(traced, jaxpr_as_fun(traced.jaxpr)), _Label(None)
        shapes = [getattr(kind, "shape", ()) for kind in traced.jaxpr.in_avals]
        request, leeway, full = self.request, NO_LEEWAY, None
        if self._largest and shapes != self._largest[0] and is_within(shapes, self._largest[0]):
            full = self._largest[1]
            request, leeway = for_a_smaller_batch(request.without_saved_plan(), full)
        if request.enough_bytes:  # a validation step ran without memsaver, and may still fit
            leeway = replace(leeway, may_miss_budget=True)
        decision, jitted = self._decided(traced, program, args, kwargs, request, leeway)
        if full is None:
            self._largest = shapes, decision.plan
            if request.enough_bytes:
                decision.warn_of_a_missed_budget()
            else:
                decision.announce()
        return jitted(decision.program()), _Label(full or decision.plan)

    def _jit_of(self, traced: Any, function: Function, **keywords: Any) -> Any:
        """Wrap a function of the trace's flat arrays in a `jax.jit` with the user's signature."""
        fn, out_tree = self.fn, traced.out_tree

        @functools.wraps(fn)  # for the names of static and donated arguments
        def run(*args: Any, **kwargs: Any) -> Any:
            if not private.is_tracing():  # `debug_nans` is looking for the op that made a NaN
                return fn(*args, **kwargs)
            leaves = jax.tree.leaves((args, kwargs))
            found = function(*(leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)))
            return jax.tree.unflatten(out_tree, found)

        return jax.jit(run, **(self.keywords | keywords))

    @while_planning()
    def _decided(
        self,
        traced: Any,
        program: Program,
        args: tuple,
        kwargs: dict[str, Any],
        request: Request,
        leeway: Leeway,
        device: str | None = None,
    ) -> tuple[Decision[Program], Callable[[Program], Any]]:
        """Return the planner's decision for a trace, and a function that jits a planned program."""
        shardings = private.input_shardings(traced)
        runs_on = _devices_of([*shardings, *jax.tree.leaves(self.keywords.get("out_shardings"))])
        here = compiler.name_of(runs_on[0].platform)
        infos = zip(program.inputs, jax.tree.leaves(traced.args_info), strict=True)
        given = {
            value: shards.spread_of(sharding, program.shape(value))
            for value, sharding in zip(program.inputs, shardings, strict=True)
        }
        context = CompileContext(
            device or here,
            is_whole=True,
            donated={value for value, info in infos if info.donated},
            spreads=shards.follow(program, given),
            is_outermost=True,
            input_names=traced.jaxpr.jaxpr.debug_info.arg_names or (),
        )
        options = compiler.options_for(here, self.keywords.get("compiler_options"))

        @functools.cache
        def jitted(program: Program) -> Any:
            function = functools.partial(_run, program, traced.jaxpr)
            return self._jit_of(traced, function, compiler_options=options)

        if context.device.partition(":")[0] != here.partition(":")[0]:
            others = devices.local_devices(context.device)[:1]
            backend = ProgramBackend(program, context, request, runs_on=others)
            return decide(backend, request, leeway), jitted
        judge = Judge(lambda each: jitted(each).lower(*args, **kwargs), options, runs_on[0])
        backend = ProgramBackend(program, context, request, judge, runs_on)
        return judge.decide(backend, request, leeway), jitted


def _run(program: Program, jaxpr: Any, *inputs: Any) -> Sequence[Any]:
    """Run the planned program, with the derivatives of the original jaxpr unless it has a `Ref`.

    A whole step needs derivatives because it can still be differentiated after `jax.export`.
    """
    if any(map(is_reference, [*jaxpr.consts, *inputs])):
        return program(*inputs)
    return run_with_plain_derivatives(program.__call__, jaxpr_as_fun(jaxpr), jaxpr.jaxpr, inputs)


def _devices_of(shardings: Sequence[Any]) -> list[Any]:
    """Return the devices that a step runs on, from the shardings of its arguments and results."""
    real = [
        sharding.device_set
        for sharding in shardings
        if isinstance(sharding, jax.sharding.Sharding)
        and not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    ]
    if not (mesh := jax.sharding.get_mesh()).empty:
        real.append(set(mesh.devices.flat))
    return list(max(real, key=len, default=jax.local_devices()[:1]))
