"""Lightning, whose step is `training_step`."""

import lightning
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

import memsaver
from tests.helpers.torch_steps import WIDTH, Layer, assert_equal, peak_of, sentences

WORDS = 8192


class Automatic(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        body = (Layer(part=nn.Dropout(0.1)) for _ in range(3))
        self.net = nn.Sequential(nn.Embedding(WORDS, WIDTH), *body, nn.Linear(WIDTH, WORDS))
        self.right = torchmetrics.MeanMetric()

    def loss(self, ids):
        logits = self.net(ids)
        loss = F.cross_entropy(logits.flatten(0, 1), ids.flatten())
        self.right((logits.argmax(-1) == ids).float().mean())
        self.log_dict(
            {"loss": loss, "right": self.right}, on_epoch=True, prog_bar=True, batch_size=2
        )
        return loss

    def training_step(self, ids, index):
        return self.loss(ids)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


class Manual(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, ids):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(ids))
        self.optimizers().step()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("kind", [Automatic, Manual])
def test_fit_gives_the_same_weights_and_logs_in_less_memory(kind, precision, tmp_path):
    def train(model):
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, precision=precision, default_root_dir=tmp_path
        )
        data = [sentences(length, WORDS) for length in (512, 500, 480)]
        peak_bytes = peak_of(lambda: trainer.fit(model, torch.utils.data.DataLoader(data, None)))
        loaded = kind.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
        return [*trainer.logged_metrics.values(), *loaded.parameters()], peak_bytes

    expected, plain_bytes = train(kind())
    found, peak_bytes = train(memsaver.checkpoint_model(kind()))
    assert_equal(found, expected, 1e-4 if precision == "32-true" else 2e-2)
    assert peak_bytes < plain_bytes / 4
