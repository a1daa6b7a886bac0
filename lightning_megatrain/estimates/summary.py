"""The lines that are logged at start-up."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..config import MegaTrainConfig
from ..distributed.team import Team
from ..engine.block import Block
from ..engine.gradient import GradientRoom
from ..kernels.muon import ADAM
from ..optim.muon_adam import MuonAdam
from ..planning.cost import Placement, Workload
from ..planning.host import HostPlan
from ..planning.plan import Plan
from ..planning.search import extra_device_bytes
from ..tensors.packing import Formats
from ..torch_internals import as_host
from ..units import format_count, format_size

_KINDS_SHOWN = 3
_NAMES_SHOWN = 16


def summary(module: nn.Module, blocks: Sequence[Block], plan: Plan, device: torch.device, host: HostPlan) -> str:
    parameters = [parameter for parameter in module.parameters() if not nn.parameter.is_lazy(parameter)]
    total, trainable = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    kinds = Counter(block.kind for block in blocks).most_common()
    listed = ", ".join(
        [f"{count} {kind}" for kind, count in kinds[:_KINDS_SHOWN]] + ["..."] * (len(kinds) > _KINDS_SHOWN)
    )
    if plan.window:
        of_budget = "" if plan.device_budget is None else f" of {format_size(plan.device_budget)}"
        resident = "auto" if plan.chooses_residents else len(plan.resident)
        on_device = f"about {format_size(plan.device_bytes)}{of_budget} plus activations; resident blocks: {resident}"
    else:
        on_device = "shares the host's memory, so nothing streams"
    on_disk = f", and {format_size(host.on_disk.total)} on disk" if host.on_disk.total else ""
    return (
        f"megatrain: {format_count(total)} parameters ({format_count(trainable)} trainable) "
        f"in {len(blocks)} blocks{f' ({listed})' if blocks else ''}\n"
        f"  host: about {format_size(host.in_ram)} of {format_size(host.budget)} plus activations{on_disk}\n"
        f"  {device}: {on_device}; activations: {'auto' if plan.chooses_activations else plan.activations}"
    )


def kept_gradients(room: GradientRoom) -> Iterator[str]:
    if room.size and room.is_in_budget:
        yield f"  {format_size(room.size)} more keeps .grad readable after the update, while RAM has room"
    elif room.size:
        yield f"  .grad cannot be read after the update, which would take {format_size(room.size)} more host_memory"


def placed(workload: Workload, placement: Placement) -> str:
    modes = ", ".join(f"{count} {mode}" for mode, count in sorted(Counter(placement.activations).items()))
    products = Counter(mode for chosen in placement.products.values() for mode in chosen.values())
    if products:
        modes += "; products of recomputed blocks: " + ", ".join(f"{n} {mode}" for mode, n in sorted(products.items()))
    return (
        f"megatrain: using {format_size(extra_device_bytes(workload, placement))} of spare device memory: "
        f"{len(placement.resident)} more blocks resident, {format_size(placement.ahead)} prefetched; "
        f"activations: {modes}"
    )


def savings(module: nn.Module, config: MegaTrainConfig, formats: Formats) -> Iterator[str]:
    counts: Counter[str] = Counter()
    for parameter in module.parameters():
        if codec := formats.wanted(parameter):
            counts[codec.name] += parameter.numel()
    parts = [f"{format_count(count)} weights packed as {name}" for name, count in counts.items()]
    for name in ("state", "gradients", "link", "matmul"):
        if getattr(config, name) != getattr(MegaTrainConfig, name):
            parts.append(f"{name}: {getattr(config, name)}")
    if parts:
        yield f"  lossy: {'; '.join(parts)}"


def routing(module: nn.Module, optimizers: Iterable[Optimizer]) -> Iterator[str]:
    members = [
        (parameter, "Adam" if route == ADAM else "Muon")
        for optimizer in optimizers
        if isinstance(optimizer, MuonAdam)
        for group in optimizer.param_groups
        for parameter, route in zip(group["params"], group["routes"], strict=True)
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
    ]
    for rule in ("Muon", "Adam") if members else ():
        yield f"  {rule} takes {_listed(module, [parameter for parameter, to in members if to == rule])}"


def _listed(module: nn.Module, parameters: Sequence[Tensor]) -> str:
    names = {id(parameter): re.sub(r"\.\d+(?=\.)", ".*", name) for name, parameter in module.named_parameters()}
    taken = sorted(parameters, key=lambda parameter: -parameter.numel())
    kinds = list(dict.fromkeys(names.get(id(parameter), "(outside the module)") for parameter in taken))
    more = [f"{len(kinds) - _NAMES_SHOWN} more"] * (len(kinds) > _NAMES_SHOWN)
    listed = ", ".join(kinds[:_NAMES_SHOWN] + more) or "nothing"
    return f"{format_count(sum(parameter.numel() for parameter in taken))}: {listed}"


def quantized_copies(size: int, fits: bool) -> Iterator[str]:
    if size and fits:
        yield f"  {format_size(size)} more keeps the layers' weights in 8 bits for the link, while RAM has room"
    elif size:
        yield f"  weights cross the link in 16 bits, since the RAM cannot spare {format_size(size)} for 8-bit copies"


def products(module: nn.Module, name: str, used: Container[int]) -> str:
    """From the first training step, which shows how each matrix is used."""
    with as_host():
        matrices = [each for each in module.parameters() if not nn.parameter.is_lazy(each) and each.dim() > 1]
        ours, others = ([each for each in matrices if (id(each) in used) is wanted] for wanted in (True, False))
        lines = f"products in {name} take {_listed(module, ours)}", f"the other matrices are {_listed(module, others)}"
    return "megatrain: " + "\n  ".join(lines)


def on_ranks(team: Team, whole: Iterable[Optimizer]) -> Iterator[str]:
    yield (
        f"  ranks: {team.machines} x {len(team.neighbours)}, one host copy for each machine; "
        f"update threads for each rank: {team.cores.threads}"
    )
    for optimizer in whole:
        yield f"  {type(optimizer).__name__} may look at all parameters, so each rank runs all of it"
