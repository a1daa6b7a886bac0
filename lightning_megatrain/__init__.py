"""Train an unchanged LightningModule that does not fit the GPU. Importing this registers ``strategy="megatrain"``."""

from .config import MegaTrainConfig
from .optim.muon_adam import MuonAdam
from .plugins.precision import MegaTrainPrecision
from .plugins.strategy import MegaTrainStrategy
from .plugins.strategy import register_strategies as _register_strategies

__all__ = ["MegaTrainConfig", "MegaTrainPrecision", "MegaTrainStrategy", "MuonAdam"]

_register_strategies()
