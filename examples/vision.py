"""A residual conv net that learns which way the stripes in a noisy image run."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_megatrain  # noqa: F401


class Residual(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(inplace=True))

    def forward(self, x):
        return x + super().forward(x)


class Classifier(L.LightningModule):
    def __init__(self, width: int = 16, depth: int = 4, lr: float = 3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.stem, self.head = nn.Conv2d(1, width, 3), nn.Linear(width, 2)
        self.blocks = nn.Sequential(*(Residual(width) for _ in range(depth)))

    def forward(self, images):
        return self.head(self.blocks(self.stem(images)).mean((2, 3)))

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch):
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)

    def train_dataloader(self):
        return stripes(1280)

    def test_dataloader(self):
        return stripes(256)


def stripes(count):
    labels = torch.randint(2, (count,))
    rows = (torch.arange(12) + 6 * torch.rand(count, 1, 1, 1)).sin().expand(-1, 1, 12, 12)
    images = torch.where(labels.view(-1, 1, 1, 1) == 1, rows, rows.mT) + torch.randn(count, 1, 12, 12)
    return DataLoader(TensorDataset(images, labels), batch_size=32)


if __name__ == "__main__":
    L.seed_everything(0)
    module = Classifier()
    trainer = L.Trainer(strategy="megatrain", devices=1, max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(module)
    trainer.test(module)
