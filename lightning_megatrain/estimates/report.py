"""``plan``: every preset's estimate for a model, a machine and a job."""

import dataclasses
import math
import os
import shlex
from dataclasses import dataclass
from typing import Any

from ..config import PRESETS, MegaTrainConfig, resolve_config, strategy_name
from ..memory.system import available_host_bytes, resident_bytes
from ..planning.cost import Hardware
from ..units import parse_count, parse_size
from . import machine as this_machine
from .cards import Card, card_of, usual_ram_bandwidth
from .estimate import Estimate, estimate, longest
from .model import Model, from_count, from_pretrained, with_adapters
from .pretrained import config_of, refusal_to_tune
from .work import Batch, Machine

PREFERRED = ("exact", "8bit", "lean")
"""The first keep the user's optimizer. Wherever ``muon`` fits, ``8bit`` does."""
_FROZEN = {"8bit": "int8", "lean": "int4"}
_LAUNCH = 45e-6
"""Seconds for each kernel of a streamed layer. It follows from `host_time`, on a machine of middling speed."""
_LIMITS = {"gpus": 64, "machines": 4096, "lora": 4096, "batch_size": 2**20, "length": 2**24, "accumulate": 2**20}


@dataclass(frozen=True)
class Report:
    """What :func:`plan` returns. The first seven fields are those of the recommended preset."""

    preset: str
    fits: bool
    tokens_per_second: float
    seconds: float
    host_bytes: int
    device_bytes: int
    trainer: str
    finetune: str | None
    """The command, unless it does not take this job."""
    model: str
    parameters: int
    active_parameters: int
    trainable_parameters: int
    gpu: str
    gpus: int
    machines: int
    is_measured: bool
    host_memory: int
    device_memory: int | None
    tokens: int
    length: int
    accumulate: int
    presets: dict[str, Estimate]
    longest: int
    """The longest single sequence that the recommended preset fits, up to the model's own limit."""

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def usual_length(model: Model, accelerator: str) -> int:
    usual = 256 if accelerator == "cpu" else 2048
    return min(usual, model.longest or usual)


def settings_of(preset: str, model: Model) -> dict[str, Any]:
    """Beyond the preset's own. Under LoRA almost all weights are frozen, so a preset saves on those."""
    if model.has_adapters and preset in _FROZEN:
        return {"frozen_weights": _FROZEN[preset]}
    return {"frozen_weights": "bf16"} if model.is_in_bf16 and model.trainable < model.parameters else {}


def plan(
    model: str | os.PathLike[str] | Any | None = None,
    *,
    params: int | str | None = None,
    active_params: int | str | None = None,
    lora: int | None = None,
    gpu: str | None = None,
    tflops: float | None = None,
    efficiency: float | None = None,
    gpu_bandwidth: int | str | None = None,
    link: int | str | None = None,
    gpus: int = 1,
    machines: int = 1,
    host_memory: int | str | None = None,
    device_memory: int | str | None = None,
    ram_bandwidth: int | str | None = None,
    network: int | str = "12.5GB",
    tokens: int | str = "100M",
    batch_size: int | None = None,
    length: int | None = None,
    accumulate: int = 1,
    compile: bool = False,
    matmul: str = "native",
) -> Report:
    """Estimate whether a model fits, and how long training takes, under each preset. No weights are loaded.

    Args:
        model: A Hugging Face name, a folder, a ``config.json`` or a Transformers config.
        params: Or only a size, such as ``"120B"``, for a model with Llama's proportions.
        active_params: With ``params``, those of a mixture of experts that each token uses.
        lora: The rank of adapters, if only those are trained.
        gpu: A known card, such as ``"4090"``. By default this machine is measured.
        tflops: A card's dense 16-bit rate. With ``device_memory`` it stands for a card that is not known.
        efficiency: The share of that rate which products reach. By default 0.87, or 1 if the rate allows for it.
        gpu_bandwidth: Bytes a second in the card's memory.
        link: Bytes a second between the host and the card, each way.
        gpus: In each machine.
        machines: How many there are.
        host_memory: The RAM that a run may take on each. By default, what is free here.
        device_memory: The same for each GPU. By default, all of it.
        ram_bandwidth: Bytes a second. By default, that of the host which such a card usually sits in.
        network: Bytes a second between machines.
        tokens: How many to train on.
        batch_size: Sequences in a micro-batch, on each GPU. By default, enough for 16k tokens and to hide the link, or
            as many as fit.
        length: Tokens in a sequence. By default 2,048, 256 on CPU, or the most that the model takes.
        accumulate: Micro-batches in a step.
        compile: Whether the run has ``compile: true``.
        matmul: That setting of the run.
    """
    matmul = MegaTrainConfig(matmul=matmul).matmul
    asked: dict[str, Any] = ({"compile": True} if compile else {}) | ({} if matmul == "native" else {"matmul": matmul})
    counts = dict(gpus=gpus, machines=machines, lora=lora, batch_size=batch_size, length=length, accumulate=accumulate)
    for name, value in counts.items():
        if value is not None and not (isinstance(value, int) and 1 <= value <= _LIMITS[name]):
            raise ValueError(f"{name} must be a whole number from 1 to {_LIMITS[name]:,}, but got {value!r}.")
    if efficiency is not None and not (isinstance(efficiency, int | float) and 0.01 <= efficiency <= 1):
        raise ValueError(f"efficiency must be a share from 0.01 to 1, but got {efficiency!r}.")
    if (model is None) == (params is None) or (active_params is not None and params is None):
        raise ValueError("Give either a model, or its number of parameters with that of the active ones if you like.")
    sizes = dict(host_memory=host_memory, device_memory=device_memory, ram_bandwidth=ram_bandwidth, network=network)
    sizes |= dict(gpu_bandwidth=gpu_bandwidth, link=link)
    given = {name: _size(name, value) for name, value in sizes.items() if value is not None}
    total, known, name = _count("tokens", tokens), card_of(gpu, tflops, given.get("device_memory")), ""
    if params is None:
        config = config_of(model)
        described = from_pretrained(config)
        if isinstance(model, str | os.PathLike):
            described = dataclasses.replace(described, name=str(model))
        if not refusal_to_tune(config, described.name):
            name = "MODEL" if model is config else config.name_or_path
    else:
        name = "MODEL"
        described = from_count(
            _count("params", params), None if active_params is None else _count("active", active_params)
        )
    if length is not None and length > (described.longest or length):
        raise ValueError(
            f"This model takes sequences of at most {described.longest:,} tokens, but length is {length:,}."
        )
    if lora is not None:
        described = with_adapters(described, lora)
    card = known or this_machine.card_for(this_machine.default_device(), matmul)
    card = dataclasses.replace(card, efficiency=efficiency or card.efficiency)
    machine = _machine(card, known is None, gpus, machines, given)
    batch = Batch(batch_size or 0, length or usual_length(described, card.accelerator), accumulate)
    report = _report(described, machine, batch, total, is_measured=known is None, asked=asked)
    return dataclasses.replace(
        report, finetune=_command(report, name, lora, matmul) if name and machines == 1 else None
    )


def _count(name: str, value: int | str) -> int:
    if (count := parse_count(str(value))) < 1:
        raise ValueError(f"{name} must be at least 1, but got {value!r}.")
    return count


def _size(name: str, value: int | str) -> int:
    try:
        size = parse_size(str(value))
    except ValueError:
        size = 0
    if size < 2**20:
        raise ValueError(f"{name} must be a size with its unit, such as '64GB', but got {value!r}.")
    return size


def _machine(card: Card, is_measured: bool, gpus: int, machines: int, given: dict[str, int]) -> Machine:
    if card.memory is None and (gpus > 1 or "device_memory" in given):
        raise ValueError(
            f"On {card.name} the host's memory is the device's. Name a GPU, or give only the host's memory."
        )
    card = dataclasses.replace(card, memory=given.get("device_memory", card.memory))
    card = dataclasses.replace(
        card, bandwidth=given.get("gpu_bandwidth", card.bandwidth), link=given.get("link", card.link)
    )
    ram = given.get("ram_bandwidth", card.ram if is_measured else usual_ram_bandwidth(card, gpus))
    hardware = Hardware(
        card.flops * card.efficiency, card.link, ram, devices=gpus, machines=machines, fabric=card.fabric
    )
    hardware = dataclasses.replace(hardware, network=given.get("network", math.inf))
    hardware = hardware if card.memory is None else dataclasses.replace(hardware, launch=_LAUNCH)
    return Machine(card, hardware, given.get("host_memory") or _free_bytes(card, gpus))


def _free_bytes(card: Card, gpus: int) -> int:
    """An estimate includes Python and the libraries, which this process has loaded already."""
    claimed = gpus * (card.memory or 0) * card.is_integrated
    return max(available_host_bytes() - claimed, 0) + resident_bytes()


def on_this_machine(device: Any, gpus: int, host_memory: int | None, matmul: str = "native") -> Machine:
    card = this_machine.card_for(device, matmul)
    hardware = Hardware(card.flops / (gpus if card.memory is None else 1), card.link, card.ram, devices=gpus)
    return Machine(card, hardware, min(filter(None, (host_memory, _free_bytes(card, gpus)))))


def _report(
    model: Model, machine: Machine, batch: Batch, tokens: int, is_measured: bool, asked: dict[str, Any]
) -> Report:
    settings = {preset: settings_of(preset, model) | asked for preset in PRESETS}
    configs = {preset: resolve_config(preset, {}, each) for preset, each in settings.items()}
    presets = {preset: estimate(config, model, machine, batch, tokens) for preset, config in configs.items()}
    best = presets[preset := next((preset for preset in PREFERRED if presets[preset].fits), PREFERRED[-1])]
    return Report(
        preset=preset,
        fits=best.fits,
        tokens_per_second=best.tokens_per_second,
        seconds=best.seconds,
        host_bytes=best.host_bytes,
        device_bytes=best.device_bytes,
        trainer=_trainer_line(preset, settings[preset], machine.hardware, best.precision, batch),
        finetune=None,
        model=model.name,
        parameters=model.parameters,
        active_parameters=model.active,
        trainable_parameters=model.trainable,
        gpu=machine.card.name,
        gpus=machine.hardware.devices,
        machines=machine.hardware.machines,
        is_measured=is_measured,
        host_memory=machine.host_memory,
        device_memory=machine.card.memory,
        tokens=tokens,
        length=batch.length,
        accumulate=batch.accumulate,
        presets=presets,
        longest=longest(configs[preset], model, machine, batch.accumulate),
    )


def _command(report: Report, model: str, lora: int | None, matmul: str) -> str:
    flags = {"model": model, "data": "DATA", "output": "tuned", "lora": lora, "preset": report.preset}
    flags |= {"matmul": None if matmul == "native" else matmul}
    flags |= {"length": report.length, "batch-size": report.presets[report.preset].batch_size}
    flags |= {name: count for name, count in (("accumulate", report.accumulate), ("devices", report.gpus)) if count > 1}
    words = [word for name, value in flags.items() if value is not None for word in (f"--{name}", str(value))]
    return shlex.join(["megatrain", "finetune", *words])


def _trainer_line(preset: str, settings: dict[str, Any], hardware: Hardware, precision: str, batch: Batch) -> str:
    strategy = f'"{strategy_name(preset)}"'
    if settings:
        listed = ", ".join(f"{name}={value!r}" for name, value in ({"preset": preset} | settings).items()).replace(
            "'", '"'
        )
        strategy = f"MegaTrainStrategy({listed})"
    arguments = [f"strategy={strategy}", f"devices={hardware.devices}"]
    arguments += [f"num_nodes={hardware.machines}"] * (hardware.machines > 1) + [f'precision="{precision}"']
    arguments += [f"accumulate_grad_batches={batch.accumulate}"] * (batch.accumulate > 1)
    return f"Trainer({', '.join(arguments)}, gradient_clip_val=1.0)"
