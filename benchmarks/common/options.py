"""The command-line options that the jobs share."""

import argparse
from pathlib import Path


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def new_parser(module: str, description: str | None) -> argparse.ArgumentParser:
    """The parser of a job, from its runner's `__name__` and `__doc__`."""
    command = "python -m benchmarks " + module.rpartition(".")[2].replace("_", "-")
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(command, description=description, formatter_class=formatter)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")


def add_rounds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=positive, default=7, help="timed runs (default: 7)")


def add_note(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--note", default="", help="a sentence on the conditions of this run")
