"""Small PyTorch models, and a measure of their peak that does not use memsaver."""

import itertools

import torch
from torch import nn

WIDTH, ROWS, MIB = 32, 2048, 2**20


class Layer(nn.Module):
    """A residual layer, whose hidden tensor goes through `inside(layer, hidden)`."""

    def __init__(self, inside=None, part=None):
        super().__init__()
        self.linear, self.inside, self.part = nn.Linear(WIDTH, WIDTH), inside, part

    def forward(self, x):
        hidden = torch.sigmoid(self.linear(x))
        hidden = self.part(hidden) if self.part else hidden
        hidden = self.inside(self, hidden) if self.inside else hidden
        return x + hidden.cos().square()


def stack(make_layer=Layer, depth=12):
    torch.manual_seed(3)
    return nn.Sequential(*(make_layer() for _ in range(depth)))


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(rows))


def loss_of(model):
    return lambda x: model(x).square().mean()


class WordModel(nn.Module):
    """Its logits are by far its largest tensor."""

    def __init__(self, words=4096):
        super().__init__()
        torch.manual_seed(3)
        self.table, self.body = nn.Embedding(words, WIDTH), Layer(part=nn.Dropout(0.1))
        self.head = nn.Linear(WIDTH, words)

    def forward(self, ids):
        logits = self.head(self.body(self.table(ids)))
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def sentences(length=512, words=4096):
    return torch.randint(words, (2, length), generator=torch.Generator().manual_seed(length))


def peak_of(run):
    with torch.profiler.profile(profile_memory=True) as profiler:
        run()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def step_peak(model, loss, *args):
    model.zero_grad()
    return peak_of(lambda: loss(*args).backward())


def state_of(model):
    """Copies of the gradients, the buffers and the generator's state."""
    tensors = [*(weight.grad for weight in model.parameters()), *model.buffers()]
    return [torch.get_rng_state(), *(None if t is None else t.clone() for t in tensors)]


def after_a_step(model, loss, *args):
    model.zero_grad()
    torch.manual_seed(5)
    (value := loss(*args)).backward()
    return [value.detach(), *state_of(model)]


def assert_equal(found, expected, tolerance=1e-4):
    """Floats may differ by this share of their tensor's largest finite element."""
    for got, want in zip(found, expected, strict=True):
        is_float = want is not None and want.is_floating_point() and want.numel()
        largest = float(want.detach().to_dense().nan_to_num(0, 0, 0).abs().max()) if is_float else 0
        slack = tolerance * largest + 1e-7 * bool(is_float)
        torch.testing.assert_close(got, want, rtol=0, atol=slack, equal_nan=True)
