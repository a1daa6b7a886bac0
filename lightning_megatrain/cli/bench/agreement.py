"""Checks that the contenders trained alike, without which their speeds cannot be compared."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...config import LOSSY, MegaTrainConfig

_TOLERANCES = {"64-true": 1e-4, "32-true": 1e-4, "16-mixed": 5e-3, "bf16-mixed": 5e-3}
_TOLERANCE_WITHOUT_MASTER = 2e-2


def is_lossy(config: MegaTrainConfig) -> bool:
    return any(getattr(config, name) != getattr(MegaTrainConfig, name) for name in LOSSY)


def compare_losses(losses: Mapping[str, Sequence[float]], precision: str, lossy: bool) -> dict[str, Any]:
    """Each run's largest relative difference from the reference at any step. Lossy settings may differ."""
    excused = ["megatrain"] if lossy and "megatrain" in losses else []
    reference = min(losses, key=lambda name: (name in excused, name != "plain", name != "megatrain"), default=None)
    tolerance = _TOLERANCES.get(precision, _TOLERANCE_WITHOUT_MASTER)
    others = [name for name in losses if name != reference]
    differences = {name: _difference(losses[name], losses[reference]) for name in others} if reference else {}
    return {
        "reference": reference,
        "tolerance": tolerance,
        "differences": differences,
        "lossy": excused,
        "disagree": [name for name in others if differences[name] > tolerance and name not in excused],
    }


def _difference(losses: Sequence[float], reference: Sequence[float]) -> float:
    if len(losses) != len(reference) or not all(map(math.isfinite, [*losses, *reference])):
        return math.inf
    return max(abs(a - b) / max(abs(b), 1e-9) for a, b in zip(losses, reference, strict=True))
