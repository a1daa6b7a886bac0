"""Train an unchanged LightningModule that does not fit the GPU. Importing this registers ``strategy="megatrain"``."""

from .config import MegaTrainConfig
from .engine.loading import load_weights
from .engine.saving import save_weights
from .optim.muon_adam import MuonAdam
from .plugins.precision import MegaTrainPrecision
from .plugins.strategy import MegaTrainStrategy
from .plugins.strategy import register_strategies as _register_strategies

__all__ = ["MegaTrainConfig", "MegaTrainPrecision", "MegaTrainStrategy", "MuonAdam", "load_weights", "save_weights"]

_register_strategies()
