import diffusers
import pytest
import torch
import torch.nn.functional as F

import memsaver
from tests.helpers.torch_steps import after_a_step, assert_equal, step_peak


@pytest.mark.parametrize("checkpoints_itself", [False, True])
def test_a_u_net_with_its_loss_outside(checkpoints_itself, tmp_path):
    images, text = torch.randn(16, 4, 32, 32), torch.randn(16, 7, 32)

    def train(line):
        torch.manual_seed(0)
        model = diffusers.UNet2DConditionModel(
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            block_out_channels=(32, 32),
            layers_per_block=1,
            cross_attention_dim=32,
            dropout=0.1,
        )
        line(model)
        if checkpoints_itself:
            model.enable_gradient_checkpointing()

        def loss():
            noise = torch.randn_like(images)
            return F.mse_loss(model(images + noise, torch.arange(16), text).sample, noise)

        seen = after_a_step(model, loss)
        model.save_pretrained(tmp_path)
        assert (
            type(diffusers.AutoModel.from_pretrained(str(tmp_path)))
            is diffusers.UNet2DConditionModel
        )
        return seen, step_peak(model, loss)

    (expected, plain_bytes), (found, peak_bytes) = map(train, (id, memsaver.checkpoint_model))
    assert_equal(found, expected, 1e-3)
    assert peak_bytes < plain_bytes / (1.5 if checkpoints_itself else 5)
