"""Reads the time, the peak and the gradients of a step on PyTorch, on a GPU if there is one."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from memsaver.torch.supervisor import Meter

IS_ON_GPU = torch.cuda.is_available()


@dataclass
class Trainee:
    """A model under one method."""

    model: torch.nn.Module
    loss: Callable[..., torch.Tensor]

    def seconds(self, inputs: dict[str, Any]) -> float:
        self.model.zero_grad()
        torch.manual_seed(1)
        began = time.perf_counter()
        self.loss(**inputs).backward()
        if IS_ON_GPU:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    def peak_bytes(self, inputs: dict[str, Any]) -> int:
        self.model.zero_grad()
        if IS_ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        with (meter := Meter("GPU:0" if IS_ON_GPU else "CPU:0")).piece():
            self.seconds(inputs)
        self.model.zero_grad()
        return meter.peak_bytes

    def gradients(self) -> list[np.ndarray]:
        found = (weight.grad for weight in self.model.parameters())
        return [each.float().cpu().numpy() for each in found if each is not None]
