"""Builds the text and the tables of `Plan.report()`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from memsaver.core.units import format_bytes
from memsaver.records.layer_names import name_for_all, unnumbered
from memsaver.records.record import Record
from memsaver.records.summary import Curve, Held, Recomputed, Summary
from memsaver.report.advice import (
    AS_COMPILED,
    PLAN_AS_COMPILED,
    advice,
    in_users_terms,
    main_cause,
    note_on_absent_device,
    why_whole,
)
from memsaver.report.document import Block, Column, Paragraph, Report, Table

_KINDS_LISTED = 6  # types of recomputed op with a row of their own; the rest share one
_SPARE = "(room for the waste of the allocator or compiler)"
_LISTED_SHARE = 0.005  # rows below this share of the peak are left out, as they would show as 0%
_LITTLE_SAVED_SHARE = 0.67  # above this share of the plain peak, a report says why little is saved


def report(record: Record, notes: Sequence[str] = ()) -> Report:
    """Return a report of where the memory goes, what the plan saves, and what it cannot save."""
    return Report.of(_blocks(record, notes))


def headline(record: Record) -> str:
    """Return one line with the peak before and after, and the extra time."""
    before, after = format_bytes(record.baseline_bytes), format_bytes(record.peak_bytes)
    if _is_unchanged(record):
        return f"Predicted peak: {after}, as without memsaver"
    less = format_saving(record.baseline_bytes, record.peak_bytes)
    return f"Predicted peak: {before} -> {after} ({less}), for {record.overhead:.0%} more time"


def format_saving(baseline_bytes: int, peak_bytes: int) -> str:
    if peak_bytes > baseline_bytes:
        return "no less"
    return f"{baseline_bytes / max(peak_bytes, 1):.1f}x less"


def _is_unchanged(record: Record) -> bool:
    return record.peak_bytes == record.baseline_bytes and not record.overhead


def _blocks(record: Record, notes: Sequence[str]) -> Iterator[Block]:
    summary = record.summary
    yield Paragraph(headline(record), bold=True)
    if not record.schedule:
        yield Paragraph("The step is empty.")
        return
    if summary.settings:
        yield Paragraph(f"Planned for {summary.settings}.")
    if note := note_on_absent_device(summary):
        yield Paragraph(note)
    yield _totals(record)
    yield from map(Paragraph, notes)
    if summary.device.endswith(AS_COMPILED):
        yield Paragraph(
            "These peaks are XLA's buffer assignments. The sizes below are from memsaver's model, "
            "which also counts tensors that XLA fuses away."
        )
    elif summary.device.endswith(PLAN_AS_COMPILED):
        yield Paragraph(
            "The planned peak is XLA's buffer assignment. The plain peak and the sizes below are "
            "from memsaver's model, which also counts tensors that XLA fuses away."
        )
    yield _held("plain", summary.held_before, summary.before, record.baseline_bytes)
    if kinds := [m for m in summary.made_by if m.bytes >= _LISTED_SHARE * record.baseline_bytes]:
        sizes = ", ".join(f"{made.kind} {format_bytes(made.bytes)}" for made in kinds)
        yield Paragraph(f"By the op that made it: {sizes}.")
    if not _is_unchanged(record):
        yield _held("planned", summary.held_after, summary.after, record.peak_bytes)
    yield _chunked(record)
    if summary.stays_whole:
        yield Paragraph(f"{why_whole(summary.stays_whole)}.")
    yield _recomputed(summary.recomputed)
    if record.loops:
        yield Paragraph("Loops keep only some of their steps, and run the others again.")
    yield Table(
        "Held at the peak, and cannot be recomputed",
        [_SIZE, _TENSORS, Column("Largest"), _SOURCE, Column("Because it")],
        [
            [format_bytes(k.bytes), str(k.count), k.name, k.source, k.reason.value]
            for k in summary.kept
        ],
    )
    yield Paragraph(_conclusion(record))
    yield Table(
        "What would lower the peak, by estimate",
        [Column("Peak", True), Column("Time", True), Column("Change")],
        [[format_bytes(w.peak_bytes), f"{1 + w.overhead:.2f}x", w.change] for w in record.remedies],
    )
    if summary.device:
        yield Paragraph(
            f"These figures are predictions for {summary.device}: nothing was run. "
            "memsaver.measure(step, *batch) gives real ones."
        )


_SIZE, _TENSORS, _SOURCE = Column("Size", True), Column("Tensors", True), Column("Source")


def _totals(record: Record) -> Table:
    resident = record.summary.resident_bytes
    sizes = [("Peak of the step", record.baseline_bytes, record.peak_bytes)]
    if resident:
        sizes += [
            ("Resident: weights, optimizer state, inputs", resident, resident),
            ("Total", record.baseline_bytes + resident, record.peak_bytes + resident),
        ]
    rows = [[label, format_bytes(plain), format_bytes(planned)] for label, plain, planned in sizes]
    if record.budget_bytes is not None:
        rows.insert(1, ["Budget for the step", "", format_bytes(record.budget_bytes)])
    rows.append(["Time", "1.00x", f"{1 + record.overhead:.2f}x"])
    return Table("", [Column(""), Column("Plain", True), Column("Planned", True)], rows)


def _held(which: str, groups: Sequence[Held], curve: Curve, peak_bytes: int) -> Table:
    peak_bytes = max([peak_bytes, *curve.bytes])  # XLA's peak may be below the simulated one

    def share(size: int) -> str:
        return f"{size / max(peak_bytes, 1):.0%}"

    groups = [held for held in groups if held.bytes >= _LISTED_SHARE * peak_bytes] or groups
    rows = []
    for held in groups:
        where = ("" if held.count else "working memory of ") + (held.layer or held.name)
        count = str(held.count or "")
        rows.append([format_bytes(held.bytes), share(held.bytes), count, where, held.source])
    spare_bytes = peak_bytes - max(curve.bytes, default=peak_bytes)
    spare_bytes = spare_bytes if spare_bytes >= _LISTED_SHARE * peak_bytes else 0
    rest_bytes = peak_bytes - spare_bytes - sum(held.bytes for held in groups)
    for size, label in ((rest_bytes, "(everything else)"), (spare_bytes, _SPARE)):
        if groups and size > 0:
            rows.append([format_bytes(size), share(size), "", label, ""])
    columns = [_SIZE, Column("Share", True), _TENSORS, Column("Layer or op"), _SOURCE]
    return Table(f"Largest at the {which} peak", columns, rows)


def _chunked(record: Record) -> Table:
    """Return the table of loops over chunks.

    Loops share a row if they have the same largest tensor size, number of chunks and source line.
    """
    groups = defaultdict(list)
    for loop in sorted(record.summary.chunked, key=lambda loop: -loop.bytes):
        groups[loop.bytes, loop.chunks, loop.source].append(loop)
    rows = []
    for (size, chunks, source), alike in groups.items():
        counts = map(str, (chunks, len(alike), sum(loop.ops for loop in alike)))
        like_first = [a.layer for a in alike if unnumbered(a.layer) == unnumbered(alike[0].layer)]
        rows.append(
            [format_bytes(size), *counts, name_for_all(like_first) or alike[0].name, source]
        )
    numbers = [Column(title, True) for title in ("Largest", "Chunks", "Loops", "Ops")]
    title = "Split into chunks"
    if not record.loops:  # the time of checkpointed loops cannot be told apart from that of chunks
        recomputing = sum(kind.overhead for kind in record.summary.recomputed)
        title += f", for {max((1 + record.overhead) / (1 + recomputing) - 1, 0):.0%} more time"
    return Table(title, [*numbers, Column("Layer or op"), _SOURCE], rows)


def _recomputed(kinds: Sequence[Recomputed]) -> Table:
    listed, rest = list(kinds[:_KINDS_LISTED]), kinds[_KINDS_LISTED:]
    if len(rest) > 1:
        runs, size = sum(row.runs for row in rest), sum(row.bytes for row in rest)
        overhead = sum(row.overhead for row in rest)
        rest = [Recomputed(f"({len(rest)} other types)", runs, size, overhead)]
    return Table(
        "Recomputed",
        [_SIZE, Column("Extra runs", True), Column("Extra time", True), Column("Op")],
        [
            [format_bytes(row.bytes), str(row.runs), f"{row.overhead:.1%}", row.kind]
            for row in (*listed, *rest)
        ],
    )


def _conclusion(record: Record) -> str:
    summary, budget_bytes = record.summary, record.budget_bytes
    if budget_bytes is not None and _is_unchanged(record):
        return "The step fits its budget as it is, so nothing is recomputed."
    text = f"The peak is at {in_users_terms(summary.peak_at)}."
    if not (summary.recomputed or record.loops or summary.chunked):
        text = f"Nothing is recomputed. {text}"
    saves_little = record.peak_bytes > _LITTLE_SAVED_SHARE * record.baseline_bytes
    if budget_bytes is None and saves_little:
        text += f" Recomputation saves little here, because {main_cause(record)}."
    else:
        text += f" {_floor(summary)}"
    # Advise only if the plan saves little or is split. Any other plan may come from the user's own
    # checkpoints, which a search would beat.
    is_stuck = budget_bytes is None and not record.remedies and (saves_little or summary.chunked)
    return f"{text} {advice(record)}" if is_stuck and summary.device else text


def _floor(summary: Summary) -> str:
    """Return a sentence on the peak that recomputation cannot go below."""
    taker = "one op or loop takes" if summary.chunked else "one op takes"
    if summary.lower_bound_bytes <= summary.results_bytes:
        taker = "the gradients and other results take"
    opening = "With these chunks, recomputation" if summary.chunked else "Recomputation"
    return f"{opening} cannot go below the {format_bytes(summary.lower_bound_bytes)} that {taker}."
