"""The lines that are logged at start-up."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import nn

from ..engine.blocks import Block
from ..memory.sizes import format_count, format_size
from ..planning.plan import HostSize, Plan

_KINDS_SHOWN = 3


def summary(
    module: nn.Module, blocks: Sequence[Block], plan: Plan, device: torch.device, host: HostSize, host_budget: int
) -> str:
    parameters = [parameter for parameter in module.parameters() if not nn.parameter.is_lazy(parameter)]
    total, trainable = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    kinds = Counter(block.kind for block in blocks).most_common()
    listed = ", ".join(
        [f"{count} {kind}" for kind, count in kinds[:_KINDS_SHOWN]] + ["..."] * (len(kinds) > _KINDS_SHOWN)
    )
    if plan.window:
        of_budget = "" if plan.device_budget is None else f" of {format_size(plan.device_budget)}"
        on_device = (
            f"about {format_size(plan.device_bytes)}{of_budget} plus activations, {len(plan.resident)} blocks resident"
        )
    else:
        on_device = "shares the host's memory, so nothing streams"
    return (
        f"megatrain: {format_count(total)} parameters ({format_count(trainable)} trainable) "
        f"in {len(blocks)} blocks{f' ({listed})' if blocks else ''}\n"
        f"  host: about {format_size(host.total)} of {format_size(host_budget)} plus activations\n"
        f"  {device}: {on_device}; activations: {plan.activations}"
    )
