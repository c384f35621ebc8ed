"""A U-Net for one large image or volume, with random weights."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

CLASSES = 2
STRIDE = 4  # every side must be a multiple of this


class UNet(nn.Module):
    """Three levels of two convolutions each. `by_blocks` checkpoints each pair by hand."""

    def __init__(self, rank: int, has_norms: bool, width: int) -> None:
        super().__init__()
        convolution, up, norm, pool = (
            getattr(nn, f"{name}{rank}d")
            for name in ("Conv", "ConvTranspose", "InstanceNorm", "MaxPool")
        )

        def block(given: int, made: int) -> nn.Module:
            layers = []
            for each in (given, made):
                layers.append(convolution(each, made, 3, padding=1))
                layers += [*[norm(made, affine=True)] * has_norms, nn.ReLU(inplace=True)]
            return nn.Sequential(*layers)

        widths = [width, 2 * width, 4 * width]
        self.down = nn.ModuleList(map(block, [1, *widths], widths))
        self.widen = nn.ModuleList(up(2 * n, n, 2, 2) for n in widths[1::-1])
        self.up = nn.ModuleList(block(2 * n, n) for n in widths[1::-1])
        self.pool, self.head, self.by_blocks = pool(2), convolution(width, CLASSES, 1), False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        def descend(level: int, x: torch.Tensor) -> torch.Tensor:
            return self.down[level](self.pool(x) if level else x)

        def ascend(level: int, x: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
            return self.up[level](torch.cat([self.widen[level](x), skip], 1))

        def call(fn, *args):
            return checkpoint(fn, *args, use_reentrant=False) if self.by_blocks else fn(*args)

        skips = []
        for level in range(len(self.down)):
            skips.append(x := call(descend, level, x))
        for level in range(len(self.up)):
            x = call(ascend, level, x, skips[-2 - level])
        return self.head(x)


def loss_of(model: UNet, image: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(image), labels)


def inputs_of(rank: int, side: int) -> dict[str, torch.Tensor]:
    image = torch.randn(1, 1, *[side] * rank)
    return {"image": image, "labels": (image[:, 0] > 0).long()}
