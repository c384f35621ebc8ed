import re

import pytest
import torch
from torch import nn
from torch.nn import functional

import memsaver
from memsaver.search.split import loops_of
from tests.helpers.tiers import slow_except
from tests.helpers.tile_cases import CHANNELS, random_stack, random_tiles
from tests.helpers.torch_chunks import Case
from tests.helpers.torch_steps import after_a_step, assert_equal, step_peak


def applied(layer, x, weight):
    kind, sizes, strides, dilations, befores, afters, variant = layer
    rank, spatial = len(sizes), tuple(range(2, x.dim()))
    margins = [n for pair in zip(befores[::-1], afters[::-1], strict=True) for n in pair]
    halves = [min(before, size // 2) for before, size in zip(befores, sizes, strict=True)]

    def named(stem):
        return getattr(functional, stem.format(rank))

    match kind:
        case "convolution" | "grouped" | "depthwise":
            groups = {"convolution": 1, "grouped": 2, "depthwise": CHANNELS}[kind]
            filters, bias = weight[:, : CHANNELS // groups], weight.flatten()[:CHANNELS]
            return named("conv{}d")(x, filters, bias, strides, befores, dilations, groups)
        case "transposed":
            extra, bias = [variant % stride for stride in strides], weight.flatten()[:CHANNELS]
            return named("conv_transpose{}d")(
                x, weight, bias, strides, befores, extra, 1, dilations
            )
        case "max":
            dilations = dilations if variant > 7 else 1
            found, where = named("max_pool{}d")(
                x, sizes, strides, halves, dilations, bool(variant % 2), return_indices=True
            )
            return found if variant % 3 else found + where % 7
        case "average":
            return named("avg_pool{}d")(x, sizes, strides, halves, variant % 2 > 0, variant % 3 > 0)
        case "pad":
            return functional.pad(x, margins, value=0.5)
        case "mirror":
            return functional.pad(x, margins, "reflect" if variant % 2 else "replicate")
        case "crop":
            ranges = map(slice, befores, [-1 - after for after in afters], strides)
            return x[(..., *ranges)]
        case "nearest":
            mode = "nearest" if variant % 2 else "nearest-exact"
            return functional.interpolate(x, scale_factor=2 if variant < 9 else 0.5, mode=mode)
        case "linear":
            mode = {1: "linear", 2: "bilinear" if variant % 2 else "bicubic", 3: "trilinear"}[rank]
            factor = {0: 4 if rank < 3 else 2, 1: 0.5}.get(variant % 5, 2)
            return functional.interpolate(x, [int(n * factor) for n in x.shape[2:]], mode=mode)
        case "shuffle" if rank == 2:
            return functional.pixel_unshuffle(functional.pixel_shuffle(x, 2).sin(), 2)
        case "skip":
            wide = named("conv{}d")(x, weight, padding="same")
            return torch.cat([x[:, :2], wide[:, 2:]], 1) + x
        case "norm":
            centred = x - x.mean(spatial, keepdim=True)
            return centred * (centred.square().mean(spatial, keepdim=True) + 1e-3).rsqrt()
        case "excite":
            return x * x.mean(spatial, keepdim=True).sigmoid()
    matrix = weight.flatten(2)[..., 0]
    rows = functional.layer_norm(x.movedim(1, -1), [CHANNELS], matrix[0], matrix[1])
    return functional.linear(rows, matrix, matrix[2]).movedim(-1, 1)


def case_of(stack):
    torch.manual_seed(0)
    x = torch.randn(stack.batch, CHANNELS, *stack.sides, dtype=torch.float64, requires_grad=True)
    shapes = [(3,) * len(stack.sides), *(layer.sizes for layer in stack.layers)]
    weights = [(torch.randn(CHANNELS, CHANNELS, *s).double() / 3).requires_grad_() for s in shapes]

    def forward():
        h = getattr(functional, f"conv{len(stack.sides)}d")(x, weights[0], padding=1)
        for layer, weight in zip(stack.layers, weights[1:], strict=True):
            h = applied(layer, h, weight)
            h = h + h.sin() / 2
        flat = h.flatten(2)
        endings = {"image": lambda: h, "mean": lambda: flat.mean(2), "max": lambda: flat.amax(2)}
        return endings.get(stack.ending, lambda: flat @ flat.transpose(1, 2))()

    return Case(forward, [x, *weights], 1e-9)


def check_in_tiles(case, seed):
    splittable = case.splittable()
    split = random_tiles(splittable, seed)
    case.check((loops_of(splittable, split), split.chunkings))


@pytest.mark.parametrize("seed", slow_except(range(96), 0, 3, 4, 7, 10, 15))
def test_random_tiles_give_the_whole_step(seed):
    check_in_tiles(case_of(random_stack(seed)), seed)


def test_what_a_tile_does_not_own_is_false_to_any():
    x, weight = torch.randn(1, 4, 64, 48), torch.randn(4, 4, 3, 3, requires_grad=True)

    def forward():
        h = functional.conv2d(x, weight)
        return h.sum(), (h - 99).relu().any(), (h - 99).relu().long().any((2, 3)), h.all()

    check_in_tiles(Case(forward, [weight]), 0)


def with_indices(frames):
    found, where = functional.max_pool2d(frames, 2, return_indices=True)
    return found + where % 7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "seed"),
    [(with_indices, 0), (with_indices, 1), (nn.GroupNorm(2, 4, dtype=torch.float64), 2)],
)
def test_a_layer_runs_on_tiles_of_videos_whose_frames_are_its_batch(layer, seed):
    x, weight = torch.randn(2, 4, 40, 20, 16).double(), torch.randn(4, 4, 3, 1, 1).double()

    def forward():
        frames = functional.conv3d(x, weight, padding=(1, 0, 0)).transpose(1, 2).flatten(0, 1)
        return functional.conv3d(layer(frames).unflatten(0, (2, -1)).transpose(1, 2), weight)

    check_in_tiles(Case(forward, [weight.requires_grad_()], 1e-9), seed)


NORMS = {
    "batch": lambda: nn.BatchNorm2d(4),
    "bare batch": lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False),
    "frozen batch": lambda: nn.BatchNorm2d(4).eval(),
    "group": lambda: nn.GroupNorm(2, 4),
    "bare group": lambda: nn.GroupNorm(1, 4, affine=False),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
}


@pytest.mark.parametrize("is_wide", [False, True], ids=["float32", "float64, channels last"])
@pytest.mark.parametrize("norm", slow_except(NORMS, "batch", "group"))
def test_a_fused_norm_runs_on_tiles_with_the_statistics_of_the_whole(norm, is_wide):
    """The image's mean is far from 0, which a variance from float32 sums would not survive."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), NORMS[norm](), nn.Tanh(), nn.Conv2d(4, 4, 3))
    for weight in model[1].parameters():
        nn.init.normal_(weight)
    x = torch.randn(2, 3, 131, 140) + 100 * (norm != "frozen batch")
    if is_wide:
        model, x = model.double(), x.to(torch.float64, memory_format=torch.channels_last)
    buffers = [buffer.clone() for buffer in model.buffers()]

    def forward():
        own = dict(zip(dict(model.named_buffers()), map(torch.clone, buffers), strict=True))
        return torch.func.functional_call(model, own, x).square().mean((2, 3)), *own.values()

    case = Case(forward, list(model.parameters())[2:], 1e-8 if is_wide else 1e-3)
    splittable = case.splittable()
    split = random_tiles(splittable, 0)
    layout = loops_of(splittable, split)
    made_whole = [v for loop in layout.loops for v in loop.outputs if splittable.elements[v] > 999]
    assert made_whole == []
    case.check((layout, split.chunkings))


@pytest.mark.filterwarnings("error:A step took")
def test_one_image_trains_in_less_than_one_of_its_activations_also_at_a_smaller_size():
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(1, 16, 3, bias=False),
        nn.BatchNorm2d(16),
        nn.SiLU(),
        nn.Conv2d(16, 16, 3, padding=1),
    ]
    model = nn.Sequential(*layers, nn.SiLU(), nn.MaxPool2d(2), nn.Conv2d(16, 2, 3))
    model[1].momentum = 1.0  # so that both runs leave the same statistics

    def plain(x):
        return model(x).square().mean()

    activation_bytes = 16 * 4 * 400 * 330
    planned = memsaver.torch.compile(plain, budget=activation_bytes)
    for height, width in ((400, 330), (371, 302)):
        x = torch.randn(1, 1, height, width)
        # The last entry counts the batches.
        assert_equal(after_a_step(model, planned, x)[:-1], after_a_step(model, plain, x)[:-1], 1e-3)
        assert step_peak(model, planned, x) <= activation_bytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_patches_of_a_small_or_wide_convolution_are_predicted(dtype):
    """ATen's own kernel runs both, and copies a volume 27 times."""
    model, x = nn.Conv3d(8, 8, 3, padding=1, dtype=dtype), torch.ones(1, 8, 24, 24, 24, dtype=dtype)
    predicted = memsaver.plan(lambda x: model(x).square().mean(), x, split=False).baseline_bytes
    measured = step_peak(model, lambda x: model(x).square().mean(), x)
    assert predicted == pytest.approx(measured, rel=0.1)


@pytest.mark.slow
def test_the_report_offers_a_budget_that_tiles_meet_behind_norms():
    layers = [[nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU()] for _ in range(4)]
    model, x = (
        nn.Sequential(*(each for three in layers for each in three)),
        torch.ones(1, 8, 600, 600),
    )

    def loss(x):
        return model(x).square().mean()

    default = memsaver.plan(loss, x)
    (budget,) = re.findall(r'budget="(\S+)"', default.report())
    planned = memsaver.torch.compile(loss, budget=budget)
    assert step_peak(model, planned, x) < default.peak_bytes / 2
    assert "tiles along axes 2, 3" in memsaver.plan_of(planned).report()
