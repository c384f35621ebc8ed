"""DDP and FSDP on two processes, whose sequences have different lengths."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

import memsaver
from tests.helpers.torch_steps import WIDTH, Layer, assert_equal, peak_of, sentences

WORDS = 8192


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(3)
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.ModuleList(Layer(part=nn.Dropout(0.1)) for _ in range(4))

    def forward(self, ids, labelled):
        hidden = self.table(ids)
        for layer in self.layers:
            hidden = layer(hidden)
        logits = self.head(hidden)
        return {"loss": loss_of(logits, ids) if labelled else None, "logits": logits}


def loss_of(logits, ids):
    return F.cross_entropy(logits.flatten(0, 1), ids.flatten())


def backward(model, ids, labelled):
    found = model(ids, labelled)
    (found["loss"] if labelled else loss_of(found["logits"], ids)).backward()


def with_ddp(line, ids, labelled, overlaps=False, **options):
    # A plan that runs the whole model on parts of the batch has no gradient before its end.
    model, events = line(Model(), split=not overlaps), []
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.5, **options)

    def reduce(_, bucket):
        events.append(bucket.buffer().numel())
        work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    parallel.register_comm_hook(None, reduce)
    for weight in model.parameters():
        weight.register_hook(lambda _: events.append(0))

    def step():
        if not options.get("static_graph"):
            with parallel.no_sync():
                backward(parallel, ids.flip(1), labelled)
        backward(parallel, ids, labelled)

    step(), step(), events.clear()
    peak_bytes = peak_of(step)
    assert sum(events) == sum(weight.numel() for weight in model.parameters())  # each once
    if overlaps:
        first_reduced = next(at for at, elements in enumerate(events) if elements)
        assert 0 in events[first_reduced:], "none is reduced before the last is there"
    return [weight.grad for weight in model.parameters()], peak_bytes


def with_fsdp(line, ids, labelled, *, line_first=True, shards_the_head=False):
    model = line(Model()) if line_first else Model()
    for part in (*model.layers, *[model.head] * shards_the_head, model):
        fully_shard(part)
    if not line_first:
        line(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)

    def step():
        optimizer.zero_grad()
        backward(model, ids, labelled)
        optimizer.step()

    step()
    peak_bytes = peak_of(step)
    return [weight.full_tensor().detach() for weight in model.parameters()], peak_bytes


def on_one_rank(rank, store, train, options, saving):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    ids = sentences(700 - 150 * rank, WORDS)
    for labelled in (True, False):
        expected, plain_bytes = train(lambda model, **_: model, ids, labelled, **options)
        found, peak_bytes = train(memsaver.checkpoint_model, ids, labelled, **options)
        assert_equal(found, expected)
        assert peak_bytes * saving < plain_bytes, (labelled, peak_bytes, plain_bytes)
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "options", "saving"),
    [
        (with_ddp, {}, 4),
        (with_ddp, {"overlaps": True}, 0.9),
        (with_ddp, {"find_unused_parameters": True}, 4),
        (with_ddp, {"static_graph": True, "gradient_as_bucket_view": True}, 4),
        (with_fsdp, {}, 4),
        (with_fsdp, {"line_first": False}, 4),
        (with_fsdp, {"shards_the_head": True}, 4),
    ],
)
def test_two_ranks_get_plain_s_gradients_in_less_memory(train, options, saving, tmp_path):
    torch.multiprocessing.spawn(on_one_rank, (tmp_path / "store", train, options, saving), nprocs=2)
