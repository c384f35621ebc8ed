"""The `memsaver` command. Heavy imports are inside the functions, so that `--help` is fast."""

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from memsaver import frameworks

_UNIT = r"[kmgt]?i?b|bytes?|%"
# For each option, the words that still belong to its value when they follow it, like "GiB".
_CONTINUATIONS = {
    "--budget": _UNIT,
    "--memory": _UNIT,
    "--max-overhead": "%",
    "--length": "k",
    "--input-shape": r"[\d,x)\]]+(:\w+)?",
}
_LARGEST = {
    "max-batch": "largest batch",
    "max-length": "longest sequence",
    "max-image": "largest square image",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status: 1 if it fails, 2 for a wrong command line."""
    options = vars(_parser().parse_args(_joined(sys.argv[1:] if argv is None else argv)))
    command, as_json, debug = (options.pop(name, None) for name in ("command", "json", "debug"))
    save, plot = options.pop("save", None), options.pop("plot", None)
    try:
        from memsaver.tools.outputs import check_outputs

        check_outputs(save, plot)
        # What the user's model prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr), _quiet_tensorflow(not debug):
            from memsaver import commands

            answer = getattr(commands, command.replace("-", "_"))(**options)
        text = _text_of(answer, as_json)  # first, so that a saved plan has the report's advice
        if save:
            getattr(answer, "plan", answer).save(save)
        if plot:
            answer.plot().savefig(plot, dpi=150)
        _show(text, as_json)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if debug:
            raise
        print(f"memsaver: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0


class _Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        # An option that is left out takes the default of the Python function.
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"memsaver: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="memsaver",
        description="See where a model's training step takes its memory, what fits, and "
        "what that costs, without running the step.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> Any:
        own = commands.add_parser(name, help=summary, description=f"Show {summary}.")
        own.add_argument(
            "model",
            metavar="MODEL",
            help="a Transformers folder or name, a .keras file, a keras.applications name such as "
            "resnet50, or file.py:function",
        )
        _add_model_options(own.add_argument_group("the model (its own settings are the defaults)"))
        own.add_argument(
            "--no-split", dest="split", action="store_false", help="never run ops in chunks"
        )
        own.add_argument("--json", action="store_true", help="print JSON in place of the report")
        own.add_argument("--debug", action="store_true", help="show tracebacks and all logs")
        return own.add_argument

    batch = {
        "metavar": "N",
        "help": "the batch size (the function's, or else 32 for Keras and 8 for PyTorch)",
    }
    save = {"metavar": "FILE", "help": "write the plan, for checkpoint_model"}
    plot = {"metavar": "FILE", "help": "write the picture (.png, .svg, .pdf)"}

    add = command("plan", "where the memory goes, and the plan that saves it")
    add("--batch", "--batch-size", **batch)
    add("--budget", metavar="SIZE", help="for the step, above the weights: 8GiB, 25%% or device")
    add("--checkpoints", metavar="MODE", help="without a budget: auto (default), memory or speed")
    add("--max-overhead", metavar="SHARE", help="the most extra time, as in 20%%")
    add("--save", **save)
    add("--plot", **plot)

    add = command("sweep", "the curve of memory against time")
    add("--batch", "--batch-size", **batch)
    add("--points", metavar="N", help="how many plans to try (5)")
    add("--measure", action="store_true", help="also run each point, the plain step included")
    add("--plot", **plot)

    for name, what in _LARGEST.items():
        add = command(name, f"the {what} that fits, plain and with memsaver")
        add("--memory", metavar="SIZE", required=True, help="in all, weights included: 16GiB")
        if name != "max-batch":
            add("--batch", "--batch-size", metavar="N", help="the batch size (1)")
        add("--max-overhead", metavar="SHARE", help="the most extra time (50%%)")
        add("--save", **save)
    return parser


def _add_model_options(group: Any) -> None:
    add = group.add_argument
    add(
        "--input-shape",
        metavar="SHAPE",
        action="append",
        help="without the batch: 224x224x3, or 128:int32; once for each input",
    )
    add("--length", metavar="N", help="tokens in a sequence, for Transformers (up to 2048)")
    add("--lora", metavar="RANK", nargs="?", const=True, help="train only LoRA, by PEFT (rank 8)")
    add("--loss", metavar="NAME", help="a loss of the framework (to suit the model)")
    add("--optimizer", metavar="NAME", help="an optimizer of the framework (Adam, or AdamW)")
    add("--metrics", metavar="NAMES", help="Keras metrics, with commas between (none)")
    add("--precision", metavar="POLICY", help="float32 (default), mixed_float16, mixed_bfloat16")
    add("--xla", action=argparse.BooleanOptionalAction, help="compile with XLA (on for a GPU)")
    add("--device", metavar="NAME", help="cpu or gpu, which this machine need not have")


def _joined(argv: Sequence[str]) -> list[str]:
    """Rejoin values that the shell split, as in `--budget 8 GiB` and `--input-shape 32, 32, 3`."""
    words: list[str] = []
    for word in argv:
        continuation = _CONTINUATIONS.get(words[-2]) if len(words) > 1 else None
        if continuation and re.fullmatch(continuation, word, re.IGNORECASE):
            words[-1] += f" {word}"
        elif words[-1:] == ["--lora"] and not word.lstrip("-").isdecimal():  # it is no rank
            words[-1:] = ["--lora=", word]
        else:
            words.append(word)
    return words


@contextlib.contextmanager
def _quiet_tensorflow(quiet: bool) -> Iterator[None]:
    """Keep TensorFlow's C++ logs, some of which no setting turns off, out of the output."""
    framework = frameworks.first_installed("the command")
    os.environ.setdefault("KERAS_BACKEND", framework.package)
    # `--measure` can read a CPU's peak only from this allocator.
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    stderr = sys.__stderr__
    if not quiet or stderr is None or stderr is not sys.stderr:
        yield
        return
    stderr.flush()
    # Never closed, as the log handlers that are made meanwhile keep writing to it.
    real = os.fdopen(os.dup(2), "w", 1, stderr.encoding, "backslashreplace")
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stderr(real),
        contextlib.redirect_stdout(real),
    ):
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 2)


def _text_of(answer: Any, as_json: bool) -> str:
    from memsaver import planning

    if as_json:
        return json.dumps(_as_data(answer), indent=2)
    is_a_plan = isinstance(answer, planning.Plan)
    return planning.report_with_flags(answer) if is_a_plan else answer.report()


def _show(text: str, as_json: bool) -> None:
    if sys.stdout.isatty() and not as_json:
        import rich

        rich.print(text)
    else:
        print(text)
    sys.stdout.flush()


def _as_data(answer: Any) -> dict[str, Any]:
    """Convert a command's result into a dict for `--json`, with the fields in docs/cli.md."""
    from memsaver import planning
    from memsaver.report.advice import note_on_absent_device

    if isinstance(answer, planning.Plan):
        summary = planning.summary_of(answer)
        note = note_on_absent_device(summary)
        lists = ("held_before", "held_after", "made_by", "recomputed", "kept", "chunked")
        return {
            "settings": _as_data(summary.settings),
            "peak_bytes": answer.peak_bytes,
            "baseline_bytes": answer.baseline_bytes,
            "budget_bytes": planning.budget_of(answer),
            "resident_bytes": summary.resident_bytes,
            "overhead": answer.overhead,
            **{name: list(map(_as_data, getattr(summary, name))) for name in lists},
            **({"note": note} if note else {}),
        }
    fields = ((name, value) for name, value in vars(answer).items() if not name.startswith("_"))
    data = {name: value for name, value in fields if name != "note" or value}
    if "reason" in data:
        data["reason"] = data["reason"].value
    if "settings" in data:
        data["settings"] = _as_data(data["settings"])
    if "points" in data:
        data["points"] = [_as_data(point) for point in data["points"]]
    if plan := data.pop("plan", None):
        data["overhead"] = plan.overhead
    return data


def _one_line(error: Exception) -> str:
    from memsaver.report.document import printable
    from memsaver.report.flags import as_flags

    text = as_flags(str(error))
    if not isinstance(error, ValueError | OSError | ImportError | RuntimeError):
        text = f"{type(error).__name__}: {text} (--debug shows the traceback)"
    return printable(" ".join(text.split()))
