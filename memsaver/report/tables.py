"""Builds the text and the tables of `Plan.report()`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from memsaver.core.units import format_bytes
from memsaver.records.layer_names import name_for_all, unnumbered
from memsaver.records.record import Record
from memsaver.records.summary import Chunked, Curve, Held, Kept, Recomputed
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
from memsaver.report.flags import as_flags

_INPUTS_LISTED = 4
_NOTICEABLE_TIME = 0.02  # of the plain time
_KINDS_LISTED = 4  # types of recomputed op with a row of their own; the rest share one
_SPARE = "(room for the waste of the allocator or compiler)"
_LISTED_SHARE = 0.005  # rows below this share of the peak are left out, as they would show as 0%
_LITTLE_SAVED_SHARE = 0.67  # above this share of the plain peak, a report says why little is saved


def report(record: Record, notes: Sequence[str] = (), *, for_the_command: bool = False) -> Report:
    """Return a report of what holds the peak, what the plan does, and what to change next."""
    return Report.of(_blocks(record, notes, for_the_command))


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


def _blocks(record: Record, notes: Sequence[str], for_the_command: bool) -> Iterator[Block]:
    summary = record.summary
    yield Paragraph(headline(record), bold=True)
    if not record.schedule:
        yield Paragraph("The step is empty.")
        return
    if summary.settings:
        yield Paragraph(f"Planned for {summary.settings}.")
    elif summary.inputs:
        more = len(summary.inputs) - _INPUTS_LISTED
        inputs = ", ".join(summary.inputs[:_INPUTS_LISTED]) + f" and {more} more" * (more > 0)
        yield Paragraph(f"Planned for the inputs {inputs}.")
    if note := note_on_absent_device(summary):
        yield Paragraph(note)
    yield _totals(record)
    yield Paragraph("1. What holds the peak", bold=True)
    yield from _what_holds_the_peak(record)
    yield Paragraph("2. What memsaver did", bold=True)
    yield from _what_was_done(record)
    yield from map(Paragraph, notes)
    yield Paragraph("3. What to change next", bold=True)
    yield from _what_to_change(record, as_flags if for_the_command else str)
    if summary.device:
        how = "memsaver sweep --measure" if for_the_command else "memsaver.measure"
        yield Paragraph(
            f"These figures are predictions for {summary.device}. {how} gives measured ones."
        )


def _what_holds_the_peak(record: Record) -> Iterator[Block]:
    summary = record.summary
    if summary.device.endswith(AS_COMPILED):
        yield Paragraph(
            "The peaks above are XLA's buffer assignments. The sizes below are from memsaver's "
            "model, which also counts tensors that XLA fuses away."
        )
    elif summary.device.endswith(PLAN_AS_COMPILED):
        yield Paragraph(
            "The planned peak is XLA's buffer assignment. The plain peak and the sizes below are "
            "from memsaver's model, which also counts tensors that XLA fuses away."
        )
    yield _held("Without memsaver", summary.held_before, summary.before, record.baseline_bytes)
    if not _is_unchanged(record):
        yield _held("With memsaver", summary.held_after, summary.after, record.peak_bytes)
    yield Paragraph(f"The peak is at {in_users_terms(summary.peak_at)}.")


def _what_was_done(record: Record) -> Iterator[Block]:
    summary = record.summary
    if not (summary.recomputed or record.loops or summary.chunked):
        if record.budget_bytes is not None and _is_unchanged(record):
            yield Paragraph("The step fits its budget as it is, so nothing is recomputed.")
            return
        is_ordered = record.peak_bytes < record.baseline_bytes
        yield Paragraph("Nothing is recomputed." + " The ops run in another order." * is_ordered)
    yield _chunked(summary.chunked)
    yield _recomputed(summary.recomputed)
    if sum(row.overhead for row in summary.recomputed) > record.overhead + _NOTICEABLE_TIME:
        yield Paragraph("The step as a whole loses less time, as it has less new memory to touch.")
    if record.loops:
        yield Paragraph("Loops keep only some of their steps, and run the others again.")
    rows = [
        [format_bytes(k.bytes), k.layer or k.name, _tensors(k), k.source, k.reason.value]
        for k in summary.kept
        if k.bytes >= _LISTED_SHARE * record.peak_bytes or len(summary.kept) == 1
    ]
    columns = [_SIZE, Column("Op"), _TENSOR, _SOURCE, Column("Because it")]
    yield Table("Held at the peak, and cannot be recomputed", columns, rows)
    if summary.stays_whole:
        yield Paragraph(f"{why_whole(summary.stays_whole)}.")


def _what_to_change(record: Record, worded: Callable[[str], str]) -> Iterator[Block]:
    if text := _verdict(record):
        yield Paragraph(worded(text))
    yield Table(
        "What would lower the peak, by estimate, each by itself",
        [Column("Peak", True), Column("Time", True), Column("Change")],
        [
            [format_bytes(each.peak_bytes), f"{1 + each.overhead:.2f}x", worded(each.change)]
            for each in record.remedies or ()
        ],
    )
    if record.summary.resident_bytes > record.peak_bytes:
        yield Paragraph(
            "What is resident takes more than the step, and memsaver does not shrink it. Frozen or "
            "quantized weights do, and so does an optimizer with less state."
        )


def _verdict(record: Record) -> str:
    if record.budget_bytes is not None:
        if record.peak_bytes <= record.budget_bytes:
            return "Nothing: the step fits its budget. For a lower peak, lower the budget."
        return "Raise the budget, or use smaller inputs: no plan was found that surely fits."
    if record.peak_bytes > _LITTLE_SAVED_SHARE * record.baseline_bytes:
        text = f"Little is saved here, because {main_cause(record)}."
        return text if record.remedies or not record.summary.device else f"{text} {advice(record)}"
    if record.remedies is None:
        return (
            "This plan has no advice: it follows checkpoints that you chose, or was saved before "
            "its report was made. memsaver.plan() with no options gives some."
        )
    if record.remedies:
        return ""
    text = "No change that memsaver tried would lower the peak by a tenth."
    return f"{text} {advice(record)}" if record.summary.device else text


_SIZE, _TENSOR, _SOURCE = Column("Size", True), Column("Largest tensor"), Column("Line")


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


def _held(title: str, groups: Sequence[Held], curve: Curve, peak_bytes: int) -> Table:
    peak_bytes = max([peak_bytes, *curve.bytes])  # XLA's peak may be below the simulated one

    def share(size: int) -> str:
        return f"{size / max(peak_bytes, 1):.0%}"

    groups = [held for held in groups if held.bytes >= _LISTED_SHARE * peak_bytes] or groups
    rows = []
    for held in groups:
        what = held.what or ("" if held.count else "working memory")
        where = " of ".join(filter(None, (what, held.layer or held.name)))
        rows.append(
            [format_bytes(held.bytes), share(held.bytes), where, _tensors(held), held.source]
        )
    spare_bytes = peak_bytes - max(curve.bytes, default=peak_bytes)
    spare_bytes = spare_bytes if spare_bytes >= _LISTED_SHARE * peak_bytes else 0
    rest_bytes = peak_bytes - spare_bytes - sum(held.bytes for held in groups)
    for size, label in ((rest_bytes, "(everything else)"), (spare_bytes, _SPARE)):
        if groups and size >= _LISTED_SHARE * peak_bytes and size:
            rows.append([format_bytes(size), share(size), label, "", ""])
    if groups:
        part, size = _largest_part(groups, peak_bytes)
        title += f", the largest part is {part}: {share(size)}"
    return Table(title, [_SIZE, Column("Share", True), Column("What"), _TENSOR, _SOURCE], rows)


def _largest_part(groups: Sequence[Held], peak_bytes: int) -> tuple[str, int]:
    """Name what holds most of the peak, and return its bytes.

    That is one layer. If none has half, it may be several whose tensors have one shape, as in a
    stage of a convolutional network.
    """
    by_layer, by_tensor = defaultdict(list), defaultdict(list)
    for held in groups:
        by_layer[held.layer or held.name].append(held)
        by_tensor[held.tensor or held.name].append(held)

    def total(own: Sequence[Held]) -> int:
        return sum(held.bytes for held in own)

    own = max(by_layer.values(), key=total)
    if 2 * total(own) < peak_bytes:
        own = max([own, *by_tensor.values()], key=total)
    layers = _listed(held.layer or held.name for held in own)
    return " of ".join(filter(None, (_listed(held.what for held in own), layers))), total(own)


def _listed(words: Iterable[str]) -> str:
    unique = list(dict.fromkeys(filter(None, words)))
    return " and ".join(filter(None, (", ".join(unique[:-1]), *unique[-1:])))


def _tensors(row: Held | Kept) -> str:
    if not row.tensor:
        return f"{row.count} tensors" if row.count > 1 else ""
    return f"{row.tensor} +{row.count - 1}" if row.count > 1 else row.tensor


def _chunked(loops: Sequence[Chunked]) -> Table:
    """Return the table of loops over chunks. Those of a layer that is repeated share a row."""
    groups = defaultdict(list)
    for loop in sorted(loops, key=lambda loop: -loop.bytes):
        groups[loop.bytes, loop.tensor, loop.cut, loop.source, unnumbered(loop.layer)].append(loop)
    rows = []
    for (size, tensor, cut, source, _), alike in groups.items():
        layer = name_for_all([loop.layer for loop in alike]) or alike[0].name
        count = f"{len(alike)} loops, each over " if len(alike) > 1 else ""
        rows.append([format_bytes(size), count + layer, tensor, cut, source])
    columns = [Column("Whole", True), Column("Layers"), _TENSOR, Column("Chunks"), _SOURCE]
    return Table("Split into chunks", columns, rows)


def _recomputed(kinds: Sequence[Recomputed]) -> Table:
    listed, rest = list(kinds[:_KINDS_LISTED]), kinds[_KINDS_LISTED:]
    if len(rest) > 1:
        runs, size = sum(row.runs for row in rest), sum(row.bytes for row in rest)
        overhead = sum(row.overhead for row in rest)
        rest = [Recomputed("other ops", runs, size, overhead)]
    rows = []
    for row in (*listed, *rest):
        ops = f"{row.runs} x {row.kind}" + (f", as in {row.layer}" if row.layer else "")
        rows.append([format_bytes(row.bytes), f"{row.overhead:.1%}", ops, row.tensor, row.source])
    return Table("Recomputed", [_SIZE, Column("Time", True), Column("Ops"), _TENSOR, _SOURCE], rows)
