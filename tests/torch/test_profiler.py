import pytest
import torch
from torch import nn

import memsaver
from tests.helpers.torch_steps import WordModel, after_a_step, assert_equal, sentences


@pytest.mark.parametrize("has_its_loss", [True, False])
def test_a_profiler_that_records_shapes_sees_the_ops_that_run(has_its_loss):
    model, ids = WordModel(), sentences()
    model = model if has_its_loss else nn.Sequential(nn.Embedding(4096, 32), nn.Linear(32, 4096))

    def loss():
        return model(ids) if has_its_loss else model(ids).logsumexp(-1).mean()

    expected = after_a_step(model, loss)
    memsaver.checkpoint_model(model)
    for _ in range(2):  # the second call with a loss outside puts off its forward pass
        with torch.profiler.profile(record_shapes=True) as profiler:
            found = after_a_step(model, loss)
        assert_equal(found, expected)
        assert "aten::addmm" in {event.name for event in profiler.events()}
