"""Switch off each search, heuristic and pass in turn, and show what it buys.

    python -m benchmarks tf-ablation search
    python -m benchmarks tf-ablation passes --switches einsums lean_kernels

"search" compares simulated plans for the benchmark models and for kinds of model from the budget
sweep. "passes" runs the models that each pass is for. Every figure is a ratio to the same plan
with nothing switched off, so above 1 means that the part helps.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import contextlib
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import memsaver
from benchmarks.common import options, tf_measuring
from benchmarks.methods import tf_steps
from benchmarks.models import tf_workloads
from benchmarks.models.tf_kinds import KINDS
from benchmarks.models.tf_sizes import SIZES
from memsaver import planning
from memsaver.core.graph import Graph
from memsaver.core.simulator import simulate
from memsaver.machine.splittable import Splittable
from memsaver.search import remembering, splitting
from memsaver.search.choose import Mode, choose_schedule
from memsaver.search.split import may_gain

BUDGET_SHARE = 0.3  # of the plain peak, for the goal "budget"
NEVER = 10**12


class Switch(NamedTuple):
    patches: dict[str, Any]  # values for names in memsaver
    goals: Sequence[str] = ("auto", "budget")
    models: Sequence[str] = ()  # for a pass: the workloads that it is for


def _as_it_is(*args: Any) -> bool:
    return False


SEARCH = {
    "second_search": Switch({"search.anneal._SPENT_SHARE": 0}, ["auto"]),
    "wide_searches": Switch({"search.anneal._WIDE_SOFTNESS": ()}, ["memory"]),
    "half_the_moves": Switch(
        {"search.anneal._MOVES_PER_NODE": 300, "search.anneal._FEWEST_MOVES": 150_000}
    ),
    "price_trend": Switch({"search.anneal._MOVES_TO_RESPOND": 0}),
    "landing": Switch({"search.anneal._FREE_SHARE": 1}),
    "low_first_price": Switch({"search.anneal._FIRST_PRICE": 0.5}),
    "temperature": Switch({"search.anneal._TEMPERATURES": (1e-9, 1e-9)}),
    "long_forward_pass": Switch({"search.choose._AUTO_FORWARD_SHARE": 0}, ["auto"]),
    "first_order": Switch({"search.choose.low_peak_order": lambda graph: graph.plain}),
    "joining": Switch({"core.coarsen._join_followers": _as_it_is}, ["auto"]),
    "lowest_threshold": Switch({"search.splitting._RUNGS": (4.5, 36)}),
    "middle_threshold": Switch({"search.splitting._RUNGS": (4.5, 288)}),
    "highest_threshold": Switch({"search.splitting._RUNGS": (36, 288)}),
    "recomputing_in_loops": Switch({"search.chunk_sizes._LARGE_BODY_NODES": NEVER}),
    "least_shrinking": Switch({"search.chunk_sizes._LEAST_SHRINKING": 1}),
    "least_gain": Switch({"search.regions._LEAST_GAIN": 0}),
    "most_passes": Switch({"search.regions._MOST_PASSES": NEVER}),
    "worth_of_time": Switch({"search.regions._WORTH_OF_TIME": 0}),
    "better_outside": Switch({"search.regions.Regions._is_better_outside": _as_it_is}),
    "small_nodes_between": Switch(
        {"search.split_loops._Members.add_small_nodes_between": _as_it_is}
    ),
    "first_regions_first": Switch(
        {"search.split_loops._Members._regions_after_another": lambda self: set()}
    ),
}
PASSES = {
    "einsums": Switch({"tf.splitting.loops.arrangements": lambda *args: {}}, models=["gpt"]),
    "equal_constants": Switch({"tf.passes.constants.merge_constants": _as_it_is}, models=["gpt"]),
    "swapped_products": Switch({"tf.splitting.chunks._TURNED_BYTES": NEVER}, models=["llm"]),
    "folded_transposes": Switch(
        {"tf.passes.transposes.fold_transposes": _as_it_is}, models=["llm"]
    ),
    "lean_kernels": Switch({"tf.passes.lean.use_lean_kernels": _as_it_is}, models=["unet"]),
}


@contextlib.contextmanager
def switched_off(switch: Switch) -> Iterator[None]:
    """The cache of schedules knows nothing of patches, so it holds only those of one switch."""
    with contextlib.ExitStack() as stack:
        for name, value in switch.patches.items():
            stack.enter_context(mock.patch(f"memsaver.{name}", value))
        stack.enter_context(mock.patch.object(remembering, "_FEWEST_NODES_FOR_DISK", NEVER))
        remembering.forget()
        yield


def graphs_of(name: str) -> tuple[Graph, Splittable]:
    """Trace a model, and return what the searches get of it."""
    found = []

    def note(backend: Any, *args: Any) -> None:
        (step,) = backend.original.steps
        found.append((step.graph, step.splittable()))
        raise InterruptedError

    with mock.patch.object(planning, "decide", note), contextlib.suppress(InterruptedError):
        if name in KINDS:
            memsaver.plan(*KINDS[name].build())
        else:
            work = tf_workloads.build(name, SIZES[name]["medium"])
            plain = tf_steps.make_step(work, "plain", xla=False).python_function
            memsaver.function(plain, autograph=False).get_concrete_function(work.x, work.y)
    return found[0]


def simulated(graph: Graph, splittable: Splittable, goal: str) -> tuple[float, float]:
    """Return the peak and the time of the plan for a goal. A peak counts as at least the budget."""
    mode = Mode.MEMORY if goal == "memory" else Mode.AUTO
    budget = (
        int(BUDGET_SHARE * simulate(graph, graph.plain).peak_bytes) if goal == "budget" else None
    )
    splittable.layouts.clear()
    if may_gain(graph) and (split := splitting.estimate(graph, splittable, mode, budget)):
        peak_bytes, slowdown = split[0], 1 + split[1]
    else:
        timeline = simulate(graph, choose_schedule(graph, mode, budget))
        peak_bytes, slowdown = timeline.peak_bytes, timeline.seconds / graph.seconds
    graph.timelines.clear()
    return max(peak_bytes, budget or 0), slowdown


def ablate_search(names: Sequence[str], models: Sequence[str]) -> None:
    graphs = {model: graphs_of(model) for model in models}

    def results(switch: Switch) -> dict[tuple[str, str], tuple[float, ...]]:
        found = {}
        with switched_off(switch):
            for model, goal in ((model, goal) for model in models for goal in switch.goals):
                began = time.process_time()
                found[model, goal] = *simulated(*graphs[model], goal), time.process_time() - began
        return found

    simulated(*graphs[models[0]], "auto")  # loads the compiled search
    usual = results(Switch({}, sorted({goal for name in names for goal in SEARCH[name].goals})))
    print("Simulated. For the peak and the step's time: the geometric mean, and the worst case.")
    for name in names:
        found, line = results(SEARCH[name]), f"{name:22}"
        for index, figure in enumerate(("peak", "time")):
            ratios = {case: found[case][index] / usual[case][index] for case in found}
            worst = max(ratios, key=ratios.__getitem__)
            mean = statistics.geometric_mean(ratios.values())
            line += f"{figure} {mean:.2f} {ratios[worst]:.2f} {'/'.join(worst):28}"
        planning_seconds = (math.fsum(each[case][2] for case in found) for each in (found, usual))
        print(f"{line}planning {next(planning_seconds) / next(planning_seconds):.2f}", flush=True)


def ablate_passes(names: Sequence[str], rounds: int) -> None:
    print(tf_measuring.route())
    for model in dict.fromkeys(model for name in names for model in PASSES[name].models):
        work = tf_workloads.build(model, SIZES[model]["medium"])
        switches = {"": Switch({})} | {n: PASSES[n] for n in names if model in PASSES[n].models}
        variants = {}
        for name, switch in switches.items():
            with switched_off(switch):
                variants[name] = tf_measuring.Variant(
                    work, tf_steps.make_step(work, "auto", False), False
                )
                variants[name].run()
        for _ in range(rounds):
            for variant in variants.values():
                variant.run()
        usual = variants.pop("")
        for name, variant in variants.items():
            first, *later = map(float.__truediv__, variant.meter.seconds, usual.meter.seconds)
            print(
                f"{name:22}{model:8}peak {variant.peak_bytes() / usual.peak_bytes():.2f}  "
                f"time {statistics.median(later):.2f}  first call {first:.2f}",
                flush=True,
            )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = options.new_parser(__name__, __doc__)
    parser.add_argument("part", choices=["search", "passes"])
    parser.add_argument("--switches", nargs="+", choices=[*SEARCH, *PASSES], metavar="NAME")
    models = [name for name in SIZES if name not in KINDS] + list(KINDS)
    parser.add_argument("--models", nargs="+", choices=models, default=models, metavar="NAME")
    options.add_rounds(parser)
    args = parser.parse_args(arguments)
    table = SEARCH if args.part == "search" else PASSES
    if strangers := set(args.switches or ()) - table.keys():
        parser.error(f"{min(strangers)} is not one of {', '.join(table)}")
    if args.part == "search":
        ablate_search(args.switches or list(table), args.models)
    else:
        ablate_passes(args.switches or list(table), args.rounds)
