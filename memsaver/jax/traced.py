"""Planning a function that is not compiled by itself: it runs in an outer `jit`, or in none."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from memsaver.jax import compiler, devices, private, shards
from memsaver.jax.backend import ProgramBackend
from memsaver.jax.derivatives import has_a_rule_on_a_reference, run_with_plain_derivatives
from memsaver.jax.extract import CompileContext
from memsaver.jax.judge import Judge
from memsaver.jax.program import Program, flatten
from memsaver.jax.staging import CannotBeTraced, Notices, stage
from memsaver.planning import Plan, decide
from memsaver.planning.conditions import while_planning
from memsaver.planning.request import Request

# True while memsaver traces a function to plan it. JAX includes it in the key of its trace caches.
inside_a_plan = jax.make_user_context(False)

_JIT_IS_DISABLED = "jax.disable_jit is in force."
SIZES_ARE_SYMBOLIC = (
    "it has a symbolic size, and a plan is for known ones. Export it for each size."
)
_CHECKS_EACH_OP = (
    "outside jax.jit, debug_nans and debug_infs check each op of a plan, also those that JAX's own "
    "functions hide. Put the step under memsaver.jax.jit."
)
_RULE_TAKES_A_REFERENCE = "a custom_vjp takes a jax.Ref. Make the outermost jit a memsaver.jax.jit."


@dataclass
class Options:
    """The state of a planned function, in its attribute `_memsaver_jax`. Wrappers share it."""

    request: Request
    latest_plan: Plan | None = None
    notices: Notices = field(default_factory=Notices)


def call_planned(call: Callable[[], Any], options: Options, roots: Iterable[Any] = ()) -> Any:
    """Compute `call()` under a plan, and return its result.

    Inside a step that is already being planned, a call that sets no `checkpoints`, `budget` or
    `max_overhead` is left to that step's plan. A call that cannot be traced or planned runs plain,
    and a warning says why. The call may store arrays in objects reachable from `roots`.
    """
    if inside_a_plan.value and not options.request.has_goal:
        return call()
    if not (because := _why_not_traced()):
        try:
            with inside_a_plan(True):
                staged = stage(call, roots)
        except CannotBeTraced as failure:
            because = str(failure)
        else:
            return staged.finish(_run_planned(options, staged.jaxpr, staged.inputs))
    returned = call()  # if the function itself is at fault, it raises its error again here
    options.notices.runs_plain(because)
    return returned


def warn_if_barriers_are_dropped() -> None:
    device = compiler.name_of(jax.default_backend())
    if not inside_a_plan.value and private.is_being_staged() and compiler.drops_barriers(device):
        compiler.warn_of_dropped_barriers()


def _why_not_traced() -> str | None:
    if private.is_jit_disabled():
        return _JIT_IS_DISABLED
    is_checked = private.checks_for_nans_or_infs()
    return _CHECKS_EACH_OP if is_checked and not private.is_being_staged() else None


def _run_planned(options: Options, jaxpr: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    program, plain = flatten(jaxpr), jaxpr_as_fun(jaxpr)
    if (is_symbolic := program.has_symbolic_sizes) or has_a_rule_on_a_reference(jaxpr.jaxpr):
        options.notices.runs_plain(SIZES_ARE_SYMBOLIC if is_symbolic else _RULE_TAKES_A_REFERENCE)
        return plain(*inputs)
    warn_if_barriers_are_dropped()
    device, request = compiler.name_of(jax.default_backend()), options.request
    if shards.are_hidden(program):
        request = replace(request, split=False)
    context = CompileContext(device, spreads=shards.follow(program, {}), is_outermost=True)
    is_judged = private.is_being_staged() or request.has_limit
    judge = _compiled_alone(device) if is_judged and _stands_alone(program) else None
    with while_planning():
        backend = ProgramBackend(program, context, request, judge, _devices_under(program, device))
        decision = (judge.decide if judge else decide)(backend, request)
    decision.announce()
    options.latest_plan = decision.plan
    return run_with_plain_derivatives(decision.program().__call__, plain, jaxpr.jaxpr, inputs)


def _devices_under(program: Program, device: str) -> Sequence[Any]:
    """Guess the devices that the program runs on. A trace only says how many its mesh has."""
    meshes = [program.types[v].sharding.mesh for v in filter(program.is_array, program.inputs)]
    count = max(mesh.size for mesh in [jax.sharding.get_abstract_mesh(), *meshes])
    is_one = count <= 1 and not private.has_named_axes()
    return devices.local_devices(device)[:1] if is_one else jax.devices()


def _stands_alone(program: Program) -> bool:
    """Return whether the program can be compiled alone: it has no mesh, named axis or reference."""
    return not private.has_named_axes() and all(
        program.is_array(value) and program.types[value].sharding.mesh.empty
        for value in program.inputs
    )


def _compiled_alone(device: str) -> Judge:
    options = compiler.options_for_a_check(device)

    def lower(program: Program) -> Any:
        kinds = (program.types[value] for value in program.inputs)
        args = [jax.ShapeDtypeStruct(k.shape, k.dtype, weak_type=k.weak_type) for k in kinds]
        try:
            return jax.jit(program.__call__, compiler_options=options).lower(*args)
        except (ValueError, NotImplementedError):  # it needs a transformation, such as `checkify`
            return None

    return Judge(lower, options, jax.local_devices()[0])
