"""The dispatch mode that records a call's ops in place of running them.

It sits below autograd and autocast, so those work as usual, and the user's Python runs once for
each call. An op on real tensors that is small and needs no gradient runs at once. If the program
needs a value, as `item()` does, that is computed from the ops so far.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch

from memsaver.machine.step import Place
from memsaver.torch import draws, frontier, meta, private
from memsaver.torch.buffers import SMALL_BYTES, Buffer, Buffers, has_storage
from memsaver.torch.decompositions import DECOMPOSITIONS, PICKED_LOSSES
from memsaver.torch.inference import Results, describe, infer
from memsaver.torch.lazy import Lazy
from memsaver.torch.program import NOWHERE, Program, aten
from memsaver.torch.recording import Evaluate, Recording
from memsaver.torch.templates import Template, filled, with_holes
from memsaver.torch.tensor_types import TensorType
from memsaver.torch.views import Geometry

_PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter, Lazy)
# The number that each op fills a new tensor with. It takes a tensor only for its type.
_FILLERS = {
    **dict.fromkeys(("empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided")),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero_", "_efficientzerotensor"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("full_like", "new_full"), "fill_value"),
    "fill_": "value",
}
_NEED_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_IN_PLACE_VIEWS = ("as_strided_", "detach_", "squeeze_", "t_", "transpose_", "unsqueeze_")
# These have a workspace of unknown size or a hidden state, resize what they write, or talk to other
# processes.
_NEVER_DEFERRED = (
    "_fused_moving_avg_obs_fq_helper",
    "_cudnn_rnn",
    "miopen_rnn",
    "mkldnn_rnn",
    "_lstm_mps",
    "lstm_mps",
    "c10d",
    "_c10d",
)


class NeedsValues(Exception):
    """An op of the backward pass cannot be recorded ahead of the gradients that it reads."""


class Deferring(private.DispatchMode):
    def __init__(self, evaluate: Evaluate, locate: Callable[[], Place], *, can_undo: bool) -> None:
        super().__init__()
        self.recording = Recording()
        self.buffers = Buffers(self.recording, keeps_undo_log=can_undo)
        self.locate, self._evaluate = locate, evaluate
        self.blocks: tuple[int, ...] = ()
        self.places: dict[int, Place] = {}  # by the number of an op's autograd node
        self.largest_bytes: dict[int, int] = {}  # of what each user's function makes, by its node
        self.own_pack_hook: Any = None
        self.after_write: Callable[[torch.Tensor], None] | None = None
        self.has_foreign_hooks = False  # as `torch.utils.checkpoint` sets for its saved tensors
        self.writes_under_foreign_hooks = False
        # The calls on tensors with a history. Their nodes hold their arguments, recorded or not.
        self.differentiated: list[Hashable] = []
        self.is_backward = False
        self.defers_all = False  # so that the ops depend on nothing that is not in the recording
        self.reads: dict[Place, list[Program]] = {}
        self.computed: dict[int, torch.Tensor] = {}  # values that a later read may start from
        self.results: list[weakref.ref[torch.Tensor]] = []  # every placeholder and view of one
        self.sources: dict[tuple[Any, int], torch.Tensor] = {}  # real inputs, by autograd's edge
        self._generators: dict[Any, torch.Tensor] = {}  # their states before the call's draws

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.without_function_modes():
            template, tensors = Template.of_call(func, args, kwargs or {})
            if any(map(has_its_own_ops, tensors)):
                return NotImplemented  # it comes back here with the plain tensors inside it
            for tensor in tensors:
                if type(tensor) is Lazy:  # it may be another call's
                    tensor.follower.fill(tensor)
            self._note_sources(tensors)
            if not self.is_backward:
                self._note_call(template, tensors)
            found = self._dispatch(template, tensors)
            # Autograd counts a write to an op's first argument as a new version, and no other.
            for slot in template.written():
                if slot and self.after_write and has_storage(tensors[slot]):
                    self.after_write(tensors[slot])
            return found

    def _dispatch(self, template: Template, tensors: list[torch.Tensor]) -> Any:
        facts = template.facts
        if not all(map(has_storage, tensors)) or facts.kind.startswith(_NEVER_DEFERRED):
            return self._run_now(template, tensors)
        if facts.is_view or facts.kind in _IN_PLACE_VIEWS:
            return self._view(template, tensors)
        is_deferred = self.defers_all or any(map(self.buffers.of, tensors))
        is_deferred |= torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        # An op on the meta device is recorded so that a read can repeat it on a CPU.
        is_deferred = is_deferred or meta.is_used_by(template, tensors)
        written = [tensors[slot] for slot in template.written()]
        if (written and not is_deferred) or torch.Tag.inplace_view in facts.tags:
            return self._run_now(template, tensors)
        self._note_place()
        if is_deferred and (decompose := DECOMPOSITIONS.get(template.fn)):
            given = {name: filled(template.get(name), tensors) for name in facts.names}
            with self:
                if (found := decompose(template.fn, given)) is not NotImplemented:
                    return found
        plain = draws.without_generator(template)
        results = None
        if torch.Tag.data_dependent_output not in facts.tags and _has_plain_arguments(plain):
            inferred = plain.changed(generator=None) if plain is not template else plain
            results = infer(inferred, list(map(TensorType.of, tensors)))
        if results and not results.types and results.returned is not None:
            return results.returned  # a question about shapes
        can_follow = all(map(self.buffers.can_follow, tensors)) and all(
            self.buffers.can_follow(tensor, writes=True) for tensor in written
        )
        if not can_follow or not (is_deferred or (results and _is_large(results.types))):
            return self._run_now(template, tensors)
        if not (results and results.types):
            return self._observe(template, tensors)
        if draws.is_draw(template):
            return self._draw(template, tensors, results)
        return self._returned(template, tensors, results, self._record(template, tensors, results))

    def defer(
        self, template: Template, tensors: Sequence[torch.Tensor], results: Results
    ) -> list[torch.Tensor]:
        """Record a call of a pure function of memsaver's own, and return placeholders for it."""
        with self.paused():
            self._note_sources(tensors)
            self._note_place()
            inputs = list(map(self.buffers.value_of, tensors))
            values = self.recording.add_known(template, inputs, results)
            return list(map(self.buffers.placeholder, values, results.types))

    def _note_sources(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.requires_grad and not self.is_backward and not self.buffer_of(tensor):
                self.sources[tensor.grad_fn, tensor.output_nr] = tensor

    def _note_call(self, template: Template, tensors: Sequence[torch.Tensor]) -> None:
        if any(tensor.requires_grad for tensor in tensors):
            self.differentiated.append(
                (template.key, *(t.shape for t in tensors if has_storage(t)))
            )
        written = [tensors[slot] for slot in template.written() if has_storage(tensors[slot])]
        if written and private.innermost_pack_hook() is not self.own_pack_hook:
            self.writes_under_foreign_hooks |= any(
                map(self.buffers.is_older_than_the_call, written)
            )

    def _note_place(self) -> None:
        if not self.is_backward:
            self.has_foreign_hooks |= private.innermost_pack_hook() is not self.own_pack_hook
            self.places.setdefault(private.next_node_number() - 1, place := self.locate())
            self.recording.context = {"place": place, "blocks": self.blocks}

    def buffer_of(self, tensor: torch.Tensor) -> Buffer | None:
        return self.buffers.of(tensor) if has_storage(tensor) else None

    def _view(self, template: Template, tensors: list[torch.Tensor]) -> Any:
        if (buffer := self.buffers.of(tensors[0])) is None:
            return template(tensors)
        if len(tensors) > 1 or not template.facts.is_aten:
            return self._run_now(template, tensors)
        if private.is_composite(template.fn):  # as `to` and `reshape`, which may copy
            with self:
                return private.decomposed(
                    template.fn, filled(template.args, tensors), template.kwargs
                )
        source, found = Geometry.of(tensors[0]), template(tensors)
        if self.buffers.as_lazy and found is not tensors[0]:
            found = private.map_only(torch.Tensor, self.buffers.as_lazy, found)
        made = found if isinstance(found, list | tuple) else [found]
        self.buffers.add_views(template, buffer, source, made)
        self.results += map(weakref.ref, made)
        return found

    def _record(
        self, template: Template, tensors: list[torch.Tensor], results: Results
    ) -> Sequence[int]:
        """Add the op to the recording, and return the values of its outputs."""
        kind, recording = template.facts.kind, self.recording
        if kind in _FILLERS and not template.slots("value") and not template.slots("out"):
            number = _FILLERS[kind]
            number = template.get(number) if isinstance(number, str) else number
            return [recording.filled(results.types[0], number)]
        if kind == "copy_":  # what it overwrites is not needed
            target, value = results.types[0], self.buffers.value_of(tensors[-1])
            if len(tensors) > 1 and tensors[1].dim() <= len(target.shape):
                value = recording.one(aten.expand.default, value, target.shape)
                return [
                    recording.one(
                        aten._to_copy.default, value, dtype=target.dtype, device=target.device
                    )
                ]
        return recording.add(template, *map(self.buffers.value_of, tensors))

    def _returned(
        self,
        template: Template,
        tensors: list[torch.Tensor],
        results: Results,
        values: Sequence[int],
    ) -> Any:
        """Return what the op would, with a placeholder for each tensor that it makes."""
        outputs = [tensors[slot] for slot in template.written()]
        for tensor, value in zip(outputs, values, strict=False):
            self.buffers.write(tensor, value)
        count = len(outputs)
        outputs += map(self.buffers.placeholder, values[count:], results.types[count:])
        if template.get("dropout_p") == 0 and template.facts.kind.endswith("_attention"):
            # The rest is the unused state of a dropout. A constant lets chunks do without it.
            outputs[2:] = [kind.empty().zero_() for kind in results.types[2:]]
        if template.fn in PICKED_LOSSES:
            # Only a mean reads the total of the weights, and that is decomposed. With a constant
            # in its place, no chunk's gradient waits for the other chunks.
            outputs[1] = results.types[1].empty().zero_()
        self.results += map(weakref.ref, outputs[count:])
        if not (self.is_backward or torch.is_grad_enabled()):  # as in an `autograd.Function`
            number, sizes = private.next_node_number() - 1, (k.bytes for k in results.types)
            self.largest_bytes[number] = max(self.largest_bytes.get(number, 0), *sizes)
        found = filled(results.returned, outputs)
        return list(found) if _returns_a_list(template) else found

    def _draw(self, template: Template, tensors: list[torch.Tensor], results: Results) -> Any:
        kind, first, recording = template.facts.kind, results.types[0], self.recording
        is_mask = template.fn is aten.bernoulli_.float or (
            kind == "native_dropout" and template.get("train") is not False
        )
        if not (is_mask or draws.advances_by_shape(template)) or not first.is_dense:
            return self._observe(template, tensors)
        state = self._state_before(template, first.device)
        recording.drawn_elements += first.elements
        if is_mask and first.shape and first.elements:
            bits, transient_bytes = draws.drawn_mask(template, TensorType.of(tensors[0]))
            recording.transient_bytes = max(recording.transient_bytes, transient_bytes)
            packed = recording.add_input(bits, is_allocated=True)
            mask = recording.one(
                draws.unpack_bits, packed, first.shape[-1], results.types[-1].dtype
            )
            values = [mask]
            if kind == "native_dropout":  # its gradient is the same product
                scale = 0.0 if template.get("p") == 1 else 1 / (1 - template.get("p"))
                scaling = Template(
                    aten.native_dropout_backward.default, *with_holes(tensors * 2, []), scale
                )
                values[:0] = recording.add(scaling, self.buffers.value_of(tensors[0]), mask)
            return self._returned(template, tensors, results, values)
        types = list(map(TensorType.of, tensors))
        if not all(
            kind.is_dense for kind in types[:1] if template.facts.kind in draws.IGNORE_THEIR_INPUT
        ):
            return self._observe(template, tensors)
        template([kind.densely().empty().zero_() for kind in types])  # this advances the generator
        transient_bytes = sum(kind.bytes for kind in (*types, *results.types))
        recording.transient_bytes = max(recording.transient_bytes, transient_bytes)
        inputs = list(map(self.buffers.value_of, tensors))
        if kind in draws.IGNORE_THEIR_INPUT:  # but the order of the draws follows its strides
            shape, strides, dtype, device = types[0]
            inputs[:1] = recording.add(
                Template(aten.empty_strided.default, shape, strides, dtype=dtype, device=device)
            )
        inputs.append(recording.add_input(state, is_allocated=True))
        drawn = recording.add_known(
            draws.without_generator(template), inputs, results, redraws=True
        )
        return self._returned(template, tensors, results, drawn)

    def _state_before(self, template: Template, device: torch.device) -> torch.Tensor:
        generator = template.get("generator")
        state = draws.state_of(device, generator)
        self._generators.setdefault((device, generator), state)
        return state

    def _observe(self, template: Template, tensors: list[torch.Tensor]) -> Any:
        """Run an op whose results cannot be foreseen. Large ones are recorded, to be recomputed."""
        self._check_may_run(template)
        is_pure = template.facts.is_aten and _has_plain_arguments(draws.without_generator(template))
        types = list(map(TensorType.of, tensors))
        if is_pure and meta.is_used_by(template, tensors):
            return self._observe_without_data(template, tensors)
        if not (is_pure and _is_large(types)):
            return self._run_now(template, tensors)
        recording, written = self.recording, template.written()
        inputs = list(map(self.buffers.value_of, tensors))
        given = [t.clone() if at in written else t for at, t in enumerate(self._compute(inputs))]
        is_draw = draws.is_draw(template)
        state = self._state_before(template, types[0].device) if is_draw else None
        before = list(map(TensorType.of, given))
        found = template(given)
        results = describe(template, given, found, before)
        if not written and not (results and _is_large(results.types)):
            self.buffers.note_created(_tensors_in(found))
            return found
        if results is None:  # it resizes what it writes, so run it on the user's own tensors
            if state is not None:
                draws.set_state(state, types[0].device, template.get("generator"))
            return self._run_now(template, tensors)
        # The op would notice if a loop over chunks rounded its input differently.
        recording.may_split = False
        inputs += [] if state is None else [recording.add_input(state, is_allocated=True)]
        values = recording.add_known(
            draws.without_generator(template), inputs, results, redraws=is_draw
        )
        made = found if isinstance(found, list | tuple) else [found]
        outputs = [*(given[slot] for slot in written), *(made[at] for at in results.made_at)]
        self.computed.update(zip(values, outputs, strict=True))
        return self._returned(template, tensors, results, values)

    def _observe_without_data(self, template: Template, tensors: list[torch.Tensor]) -> Any:
        if not template.facts.tags & _NEED_DATA:
            return template(tensors)

        def without_data(found: torch.Tensor) -> torch.Tensor:
            value = self.recording.add_input(tensor := found.to("meta"), is_allocated=True)
            self.recording.set_known(value, found)
            return self.buffers.placeholder(value, TensorType.of(tensor))

        return private.map_only(torch.Tensor, without_data, template(self.made_up(tensors)))

    def made_up(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return likely values for tensors on the meta device."""
        return self._compute(list(map(self.buffers.value_of, tensors)))

    def _run_now(self, template: Template, tensors: list[torch.Tensor]) -> Any:
        if not template.facts.kind.startswith("profiler::"):
            self._check_may_run(template)
        self.make_real(tensors)
        written = [tensors[slot] for slot in template.written()]
        # A collective writes the tensors that it is given, though its schema may not say so.
        for tensor in tensors if template.facts.kind.startswith("c10d") else written:
            if has_storage(tensor):
                self.buffers.before_write(tensor)
        if draws.is_draw(template):
            device = template.get("device") or (tensors[0].device if tensors else "cpu")
            self._state_before(template, torch.device(device))
        found = template(tensors)
        self.buffers.note_created(t for t in _tensors_in(found) if all(t is not x for x in tensors))
        return found

    def _check_may_run(self, template: Template) -> None:
        if self.defers_all:
            raise NeedsValues(f"{template.facts.kind} cannot be recorded in the backward pass")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Let ops run as usual, for a caller that is not inside the dispatcher."""
        with private.without_mode(self), private.without_function_modes():
            yield

    def make_real(self, tensors: Iterable[torch.Tensor]) -> None:
        """Compute these tensors now, if they are placeholders. They then stay in memory."""
        if buffers := list(dict.fromkeys(filter(None, map(self.buffer_of, tensors)))):
            with private.plain_kernels():
                for buffer, found in zip(
                    buffers, self._compute([b.value for b in buffers]), strict=True
                ):
                    self.buffers.fill(buffer, found.clone())

    def _compute(self, values: Sequence[int]) -> list[torch.Tensor]:
        """Compute values, and with them all that the program still holds, for the next read."""
        recording = self.recording
        known = {*recording.known, *self.computed}
        try:
            needed = {
                v
                for index in recording.needed_for(values, known)
                for v in recording.ops[index].outputs
            }
        except KeyError:
            raise NeedsValues("a value of the backward pass is read") from None
        in_use = self.buffers.in_use()
        held = {buffer.value for buffer in in_use}
        # A tensor that is far larger than those that it is made from, as logits are, is not kept.
        on_the_way = [buffer for buffer in in_use if buffer.value in needed]
        large, sources = frontier.choose(recording, on_the_way, (), ())
        kept = {buffer.value for buffer in on_the_way if buffer not in large}.union(sources)
        wanted = list(dict.fromkeys([*values, *sorted(kept & needed)]))

        def evaluate(program: Program, inputs: Sequence[Any]) -> list[torch.Tensor]:
            if any(op.kind == "pause" for op in program.ops):
                raise NeedsValues("a value of the backward pass is read")
            if any(kind.device.type == "meta" and kind.elements for kind in program.types):
                read = {
                    v for made in needed for v in recording.ops[recording.producer[made]].inputs
                }
                reads_weights = not read.union(values).isdisjoint(
                    recording.trainable | recording.frozen
                )
                program, inputs = meta.on_the_cpu(program, inputs, reads_weights=reads_weights)
            self.reads.setdefault(self.locate() if program.ops else NOWHERE, []).append(program)
            return self._evaluate(program, inputs)

        found = dict(zip(wanted, recording.evaluate(wanted, evaluate, self.computed), strict=True))
        for value, tensor in found.items():
            # What the program may have decided by must be the same when it is used later.
            kind = recording.types[value]
            if (
                value not in recording.known
                and kind.bytes <= SMALL_BYTES
                and (value in values or not kind.dtype.is_floating_point)
            ):
                recording.set_known(value, tensor)
        self._keep_for_later_reads(found, held)
        return [found[value] for value in values]

    def _keep_for_later_reads(self, found: dict[int, torch.Tensor], held: set[int]) -> None:
        """Keep the computed values that the held ones are, or are still to be computed from."""
        recording, computed = self.recording, self.computed | found
        ops = recording.needed_for(held, {*recording.known, *computed})
        useful = held.union(*(recording.ops[index].inputs for index in ops))
        self.computed = {
            v: t for v, t in computed.items() if v in useful and v not in recording.known
        }

    def undo(self) -> None:
        """Put the generators, and the tensors that the call has written, back as they were."""
        for (device, generator), state in self._generators.items():
            draws.set_state(state, device, generator)
        self.buffers.undo()


def current() -> Deferring | None:
    """Return the mode of the call that is being recorded in this thread, if one is."""
    return next((mode for mode in private.dispatch_modes() if isinstance(mode, Deferring)), None)


def has_its_own_ops(tensor: torch.Tensor) -> bool:
    kind: Any = type(tensor)
    return (
        kind not in _PLAIN_CLASSES
        and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


def _has_plain_arguments(template: Template) -> bool:
    """Return whether the template's key says all about it. An object's would hold its address."""
    return " at 0x" not in template.key[1] and "ScriptObject" not in template.key[1]  # type: ignore[index]


def _is_large(types: Iterable[TensorType]) -> bool:
    return any(kind.bytes > SMALL_BYTES for kind in types)


def _returns_a_list(template: Template) -> bool:
    returns = private.schema_of(template.fn).returns
    return len(returns) == 1 and isinstance(returns[0].type, torch.ListType)


def _tensors_in(found: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    with_holes(found, tensors)
    return tensors
