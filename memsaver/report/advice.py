"""Explains what limits a plan's peak, and what would lower it where recomputation cannot."""

from memsaver.core.graph import Reason
from memsaver.core.units import format_bytes
from memsaver.machine.step import OPTIMIZER
from memsaver.records.record import Record
from memsaver.records.summary import Held, Summary, Whole

# Suffixes of `Summary.device`. Saved plans contain them.
ON_ANOTHER_MACHINE = " on another machine"  # the machine that planned had no such device
AS_COMPILED = ", as XLA compiles the step"  # both peaks come from the compiler, not the simulator
PLAN_AS_COMPILED = ", as XLA compiles the plan"  # only the planned peak does
MORE_TIME = 'Pass checkpoints="memory"'  # how that remedy starts


def main_cause(record: Record) -> str:
    """Return a clause that completes "the peak stays where it is, because ..."."""
    summary = record.summary
    if is_best_as_compiled(record):
        return (
            "the plain step, as XLA compiles it, takes no more than any plan that was found, "
            "so it runs as it is"
        )
    if any(remedy.change.startswith(MORE_TIME) for remedy in record.remedies or ()):
        return "a lower one takes more time than is allowed"
    if summary.kept and 3 * summary.kept[0].bytes > record.peak_bytes - summary.results_bytes:
        kept = summary.kept[0]
        op = op_and_line(kept.layer or kept.name, kept.source)
        more = f" and {kept.count - 1} more like it" if kept.count > 1 else ""
        return f"{format_bytes(kept.bytes)} is held by {op}{more}, which {kept.reason.value}"
    if 2 * summary.results_bytes > record.peak_bytes:
        return f"the gradients and other results alone take {format_bytes(summary.results_bytes)}"
    if 2 * summary.lower_bound_bytes > record.peak_bytes:
        op = in_users_terms(summary.peak_at)
        return (
            f"a single op needs {format_bytes(summary.lower_bound_bytes)}, and the peak is at {op}"
        )
    return "the checkpoints or the time allowed leave nothing more to recompute"


def is_best_as_compiled(record: Record) -> bool:
    """Return whether the plan was dropped because the plain step compiles to no more memory."""
    is_compiled = record.summary.device.endswith(AS_COMPILED)
    return is_compiled and record.peak_bytes == record.baseline_bytes


def advice(record: Record) -> str:
    """Return one sentence on what the user could do to lower the peak."""
    summary = record.summary
    in_loops = sum(kept.bytes for kept in summary.kept if kept.reason is Reason.LOOP)
    is_held_by_loops = in_loops and 3 * in_loops > record.peak_bytes - summary.results_bytes
    if is_held_by_loops and not (record.loops or is_best_as_compiled(record)):
        if summary.loops_can_shrink:
            return "Allow more time, so that the loop can run twice, or use smaller inputs."
        return (
            "Unroll the loop, or use smaller inputs. A loop keeps what a conditional inside it "
            "makes, and all of its steps if it may be differentiated twice."
        )
    if record.remedies:
        best = record.remedies[0]
        return f"{best.change}: the peak would be about {format_bytes(best.peak_bytes)}."
    if 2 * summary.results_bytes > record.peak_bytes:
        return "To go lower, freeze layers or use LoRA."
    if summary.peak_at.layer.startswith(OPTIMIZER.strip()):
        return (
            "An update takes memory in proportion to its weight: freeze the largest, or use LoRA."
        )
    # Do not suggest a smaller batch: it may be 1, and if halving it helps, that is a remedy.
    return "To go lower, use smaller inputs or a smaller model."


def device_of(summary: Summary) -> str:
    """Return the name of the device, without the suffixes that say how its figures were found."""
    return summary.device.partition(",")[0].removesuffix(ON_ANOTHER_MACHINE)


def note_on_absent_device(summary: Summary) -> str:
    """Return a caveat if the step was traced without the GPU that it was planned for, or ""."""
    if ON_ANOTHER_MACHINE not in summary.device:
        return ""
    return (
        "No GPU was present, so this is the CPU's graph priced as an H100: a GPU may run another "
        "graph, since a framework picks some kernels by the device, as for attention and for "
        "recurrent layers."
    )


def in_users_terms(held: Held) -> str:
    """Name an op by the layer, loss, metric or optimizer that it belongs to."""
    return op_and_line(held.layer or held.name, held.source)


def why_whole(whole: Whole) -> str:
    size = format_bytes(whole.bytes)
    op = op_and_line(whole.layer or f"{whole.kind} {whole.name}", whole.source)
    along = "" if whole.axis is None else f" along that tensor's axis {whole.axis}"
    tensor = f"A {whole.tensor} tensor" if whole.tensor else "A tensor"
    state = (
        f"gets no smaller than chunks of {size}" if whole.is_chunked else f"of {size} stays whole"
    )
    return f"{tensor} {state}, as memsaver cannot split the {op}{along}"


def op_and_line(name: str, source: str) -> str:
    return f"{name} ({source})" if source else name
