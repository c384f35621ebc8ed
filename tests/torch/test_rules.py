"""Every split rule, along every axis that it offers, against the whole op. Also random splits."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from memsaver.search.split import loops_of
from tests.helpers.axis_splits import random_split
from tests.helpers.tiers import slow_except
from tests.helpers.torch_chunks import Case

LABELS = torch.tensor([[1, 0, 6, -100, 2], [3, 3, 5, 4, -100], [0, 1, 2, 6, 6]])
IDS = LABELS.clamp(min=0)
HEADS, SHARED_HEADS, IMAGES = (3, 4, 5, 2), (3, 2, 5, 2), (3, 4, 5, 6)
attend = F.scaled_dot_product_attention

# By the kind of op that must be split: a function, and the shapes of its arguments.
CASES = {
    "addmm": (F.linear, (3, 5, 4), (6, 4), (6,)),
    "bmm": (torch.bmm, (3, 5, 4), (3, 4, 6)),
    "mv": (torch.mv, (5, 4), (4,)),
    "mul": (lambda x, y: x * y + 2, (3, 1, 5), (4, 1)),
    "mean": (lambda x: x.mean((0, 2)), (3, 4, 5)),
    "amax": (lambda x: x.amax(1), (3, 4, 5)),
    "logsumexp": (lambda x: x.logsumexp(-1), (3, 4, 5)),
    "_softmax": (lambda x: x.softmax(1), (3, 4, 5)),
    "nll_loss_forward": (lambda x: F.cross_entropy(x.flatten(0, 1), LABELS.flatten()), (3, 5, 7)),
    "nll_loss2d_forward": (lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1), (3, 7, 5)),
    "mse_loss": (F.mse_loss, (5, 4), (5, 4)),
    "embedding": (lambda table: F.embedding(IDS, table, padding_idx=1), (7, 4)),
    "gather": (lambda x: x.gather(2, IDS[..., None]), (3, 5, 7)),
    "index": (lambda x: x[torch.arange(5), IDS[0]], (5, 70)),
    "slice": (lambda x: x.exp()[:, 1:-1].sin(), (3, 7, 2)),
    "cat": (lambda x, y: torch.cat([x, y], 1), (3, 4), (3, 5)),
    "constant_pad_nd": (lambda x: F.pad(x, (2, -1, 0, 1), value=3), (3, 4, 5)),
    "tril": (lambda x: x.tril(-1), (3, 6, 5)),
    "reshape": (lambda x: x.transpose(0, 1).reshape(4, 3, 2, 3).sin(), (6, 4, 3)),
    "native_layer_norm_backward": (lambda x, w: F.layer_norm(x, (4,), w, w), (3, 5, 4), (4,)),
    "native_group_norm_backward": (lambda x, w: F.group_norm(x, 2, w, w), IMAGES, (4,)),
    "native_batch_norm_backward": (
        lambda x, w: F.batch_norm(x, torch.ones(4), torch.ones(4), w, w),
        IMAGES,
        (4,),
    ),
    "convolution_backward": (
        lambda x, w, b: F.conv2d(x, w, b, stride=2, padding=1, groups=2),
        IMAGES,
        (6, 2, 3, 3),
        (6,),
    ),
    "convolution": (F.conv_transpose1d, (3, 4, 5), (4, 2, 3)),
    "max_pool2d_with_indices": (lambda x: F.max_pool2d(x, 2), IMAGES),
    "upsample_bilinear2d": (lambda x: F.interpolate(x, (7, 7), mode="bilinear"), IMAGES),
    "unpack_bits": (lambda x: F.dropout(x, 0.4), (5, 30, 40)),
    "_scaled_dot_product_flash_attention_for_cpu": (
        lambda q, k, v: attend(q, k, v, torch.rand(3, 1, 5, 5)),
        *[HEADS] * 3,
    ),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (
        lambda q, k, v: attend(q, k, v, is_causal=True, enable_gqa=True),
        HEADS,
        *[SHARED_HEADS] * 2,
    ),
}


def case_of(fn, shapes, dtype=torch.float32):
    torch.manual_seed(1)
    leaves = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    return Case(lambda: fn(*leaves), leaves, 1e-4 if dtype == torch.float32 else 3e-2)


@pytest.mark.parametrize("kind", CASES)
def test_a_split_op_equals_the_whole_one(kind):
    fn, *shapes = CASES[kind]
    assert kind in case_of(fn, shapes).check_each_rule()


def test_a_sum_in_16_bits_is_collected_in_float32():
    """In bfloat16, a total of 256 no longer grows by 1."""
    ones = torch.ones(1001, 2, dtype=torch.bfloat16, requires_grad=True)
    assert "sum" in Case(lambda: ones.sum(0), [ones], tolerance=0).check_each_rule()


def language_model(table, weight, scale):
    hidden = F.layer_norm(F.embedding(IDS, table), (8,), scale)
    heads = hidden.view(3, 5, 2, 4).transpose(1, 2)
    mixed = attend(heads, heads, heads, dropout_p=0.2).transpose(1, 2).flatten(2)
    logits = (hidden + F.gelu(mixed @ weight)) @ table.T
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), LABELS[:, 1:].flatten())


@pytest.mark.parametrize("seed", slow_except(range(20), 0))
def test_random_splits_of_a_step_equal_plain(seed):
    case, draw = case_of(language_model, [(7, 8), (8, 8), (8,)]), random.Random(seed)
    splittable = case.splittable()
    splits = (random_split(splittable, draw, along_slices=n % 4 == 0) for n in range(12))
    splits = list(filter(None, splits))
    assert splits
    for split in splits:
        case.check((loops_of(splittable, split), split.chunkings))


# These return memory that nothing has written, or are another name for `as_strided`.
UNDEFINED_RESULTS = ("empty", "new_empty", "resize", "as_strided", "_unsafe_masked_index")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(16))
def test_the_samples_of_pytorch_s_op_database_run_planned_and_split(part):
    from torch.testing._internal.common_methods_invocations import op_db

    failures, kinds = {}, set()
    for info in op_db[part::16]:
        if info.name.startswith(UNDEFINED_RESULTS) or not info.supports_dtype(torch.float32, "cpu"):
            continue
        torch.manual_seed(part)
        samples = info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd)
        samples = list(itertools.islice(samples, 60))
        for sample in random.Random(part).sample(samples, min(len(samples), 3)):
            given = torch.utils._pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
            leaves = [x for x in given if isinstance(x, torch.Tensor) and x.requires_grad]
            try:
                case = Case(lambda i=info, s=sample: i.op(s.input, *s.args, **s.kwargs), leaves)
            except (RuntimeError, AssertionError):
                continue  # it fails without memsaver too
            try:
                kinds |= case.check_each_rule()
            except Exception as error:
                failures[info.name] = f"{error!r:.200} {getattr(error, '__notes__', '')}"
    assert kinds
    assert not failures, "\n".join(f"{name}: {why}" for name, why in failures.items())
