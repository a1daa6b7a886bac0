"""LightningCLI, which needs ``jsonargparse[signatures]``.

python examples/lightning_cli.py fit --trainer.strategy megatrain --trainer.devices 1 --trainer.max_epochs 1
python examples/lightning_cli.py fit --config examples/lightning_cli.yaml
"""

from lightning.pytorch.cli import LightningCLI
from vision import Classifier

import lightning_megatrain  # noqa: F401

if __name__ == "__main__":
    LightningCLI(Classifier)
