"""Checking a command's output files up front, so that it does not fail after planning."""

import os
from pathlib import Path

from memsaver.records.file import FORMAT

_MODEL_SUFFIXES = (".keras", ".h5", ".hdf5")
# How much of each end of a file is searched for the mark of the program that wrote it. The mark is
# near the start or, as in a PDF, near the end.
_END_BYTES = 2**16


def check_outputs(save: str | None, plot: str | None) -> None:
    for path in filter(None, (save, plot)):
        if os.path.isdir(path):
            raise OSError(f"cannot write {path!r}: it is a folder")
        if not os.access(os.path.dirname(path) or ".", os.W_OK):
            raise OSError(f"cannot write {path!r}: its folder is missing or read-only")
    if save and plot and os.path.realpath(save) == os.path.realpath(plot):
        raise ValueError(f"--save and --plot both name {save!r}: give each a file of its own")
    if save:
        if save.lower().endswith(_MODEL_SUFFIXES):
            raise ValueError(f"--save writes a plan, not a model: give a .json file, not {save!r}")
        _check_can_replace(save, f'"{FORMAT}"', "a memsaver plan")
    if plot:
        from memsaver.report.plots import pyplot

        formats = pyplot().FigureCanvasBase.get_supported_filetypes()
        if os.path.splitext(plot)[1][1:].lower() not in formats:
            raise ValueError(f"cannot tell the format of {plot!r}: end it in .png, .svg or .pdf")
        _check_can_replace(plot, "matplotlib.org", "a plot by Matplotlib")


def _check_can_replace(path: str, mark: str, kind: str) -> None:
    """Raise `FileExistsError` unless the file is missing, is empty, or contains `mark`.

    The mark identifies earlier output, which may be replaced. Any other file is the user's.
    """
    if not os.path.isfile(path) or not (size := os.path.getsize(path)):
        return
    with Path(path).open("rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(size - _END_BYTES, 0))
        if mark.encode() not in start + file.read():
            raise FileExistsError(f"{path!r} exists and is not {kind}: remove it, or name another")
