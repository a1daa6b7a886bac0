"""The settings: one typed schema, its presets, and the sources that fill it."""

import dataclasses
import difflib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .units import parse_size

AUTO = "auto"
PRESETS: dict[str, dict[str, Any]] = {
    "exact": {},
    "8bit": {"weights": "bf16", "state": "int8"},
    "muon": {"optimizer": "muon"},
    "lean": {"optimizer": "muon", "weights": "bf16", "state": "int4", "gradients": "fold"},
}

_CHOICES = {
    "activations": (AUTO, "keep", "offload", "recompute"),
    "chunk_blocks": (AUTO, "always", "never"),
    "optimizer": ("user", "muon"),
    "weights": ("native", "bf16", "int8"),
    "frozen_weights": ("native", "bf16", "int8", "int4"),
    "state": ("native", "int8", "int4"),
    "gradients": ("keep", "fold"),
    "link": ("native", "int8", "int4"),
    "matmul": ("native", "fp8", "int8"),
}
LOSSY = ("optimizer", "weights", "frozen_weights", "state", "gradients", "link", "matmul")
"""The settings that change a run's results."""
_SWITCHES = {"false": False, "true": True, "no": False, "yes": True, "off": False, "on": True, "0": False, "1": True}
_ENVIRONMENT_VARIABLE = "MEGATRAIN_CONFIG"
_LARGEST_FILE = 2**20
_SMALLEST_BUDGET = 1024


@dataclass
class MegaTrainConfig:
    """The strategy's settings. Values are checked and put in one spelling: sizes become bytes, words lower case.

    Args:
        device_memory: The device's budget, such as ``"9GB"``. ``"auto"`` is what is free, less a margin.
        host_memory: The host's budget, likewise.
        blocks: What streams as one piece: class names or module-path globs, such as ``["model.layers.*"]``.
        activations: What happens to the tensors that a block saves for backward: ``"keep"``, ``"offload"`` or
            ``"recompute"``.
        resident_blocks: How many blocks keep their weights on the device between uses.
        optimizer: ``"muon"`` gives the hidden matrices of the module's Adam or AdamW to Muon.
        weights: How trainable matrices are stored: ``"native"``, ``"bf16"`` or ``"int8"``.
        frozen_weights: How frozen ones are: those, or ``"int4"``.
        state: How their optimizer state is: ``"native"``, ``"int8"`` or ``"int4"``.
        gradients: ``"fold"`` adds each gradient into the optimizer's state as it arrives, and keeps no buffer.
        link: How gradients and updates travel: ``"native"``, ``"int8"`` or ``"int4"``.
        disk: A folder for the optimizer state and the weights that do not fit ``host_memory``.
        compile: Whether the model's repeated layers run through ``torch.compile``.
        chunk_blocks: Whether layers run a few tokens at a time: ``"always"``, ``"never"``, or with ``"auto"`` where
            they would not fit otherwise.
        matmul: The format of the layers' large products in training steps: ``"native"``, ``"fp8"`` or ``"int8"``.
    """

    device_memory: int | str = AUTO
    host_memory: int | str = AUTO
    blocks: Any = AUTO
    activations: str = AUTO
    resident_blocks: int | str = AUTO
    optimizer: str = "user"
    weights: str = "native"
    frozen_weights: str = "native"
    state: str = "native"
    gradients: str = "keep"
    link: str = "native"
    compile: bool = False
    disk: str | None = None
    chunk_blocks: str = AUTO
    matmul: str = "native"

    def __post_init__(self) -> None:
        self.device_memory = _size("device_memory", self.device_memory)
        self.host_memory = _size("host_memory", self.host_memory)
        self.blocks = _patterns(self.blocks)
        self.resident_blocks = _count("resident_blocks", self.resident_blocks)
        self.disk = _folder(self.disk)
        self.compile = _SWITCHES[_choice("compile", self.compile, _SWITCHES)]
        for name, choices in _CHOICES.items():
            setattr(self, name, _choice(name, getattr(self, name), choices))


ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | MegaTrainConfig


def strategy_name(preset: str) -> str:
    return "megatrain" if preset == "exact" else f"megatrain_{preset}"


def saves_memory(config: MegaTrainConfig) -> bool:
    """Whether any setting trades exactness for host memory."""
    return config.gradients == "fold" or {config.weights, config.frozen_weights, config.state} != {"native"}


def resolve_config(
    preset: str, config: ConfigSource | None, overrides: Mapping[str, Any], **base: Any
) -> MegaTrainConfig:
    """Later sources win: ``base``, the preset, ``config`` or else ``$MEGATRAIN_CONFIG``, then ``overrides``."""
    settings = base | PRESETS[_choice("preset", preset, PRESETS)]
    if config is None or config == "":
        config = os.environ.get(_ENVIRONMENT_VARIABLE, "").strip() or {}
    if isinstance(config, MegaTrainConfig):
        # A field that was left at its default says nothing, so it does not undo the preset.
        defaults = dataclasses.asdict(MegaTrainConfig())
        settings |= {name: value for name, value in dataclasses.asdict(config).items() if value != defaults[name]}
    elif isinstance(config, Mapping):
        settings |= _checked(config)
    elif isinstance(config, str | os.PathLike):
        settings |= _read_file(Path(config).expanduser())
    else:
        raise ValueError(f"config must be a path, a mapping or a MegaTrainConfig, but got {config!r}.")
    return MegaTrainConfig(**settings | _checked(overrides))


def _checked(source: Mapping[Any, Any]) -> dict[str, Any]:
    """The settings that a source gives, under their proper names. An empty value gives none."""
    if isinstance(source, DictConfig):
        source = OmegaConf.to_container(source, resolve=True)  # type: ignore[assignment]
    names = [field.name for field in dataclasses.fields(MegaTrainConfig)]
    settings: dict[str, Any] = {}
    for key, value in source.items():
        name = str(key).strip().lower().replace("-", "_")
        if name not in names:
            raise ValueError(f"Unknown setting {key!r}. {nearest(name, names)}")
        if name in settings:
            raise ValueError(f"The setting {name!r} is given twice. Remove one.")
        if value is not None:
            settings[name] = value
    MegaTrainConfig(**settings)
    return settings


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError("it is larger than 1 MiB, so it cannot be a list of settings.")
        text = data.decode(json.detect_encoding(data)).expandtabs(2)  # YAML would refuse a tab.
        root = yaml.compose(text, yaml.SafeLoader)
        if root is None or root.tag.endswith(":null"):
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise ValueError("it must hold lines of the form `setting: value`.")
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise ValueError("YAML aliases are not read. Quote a value that starts with `*`.")
        return _checked(OmegaConf.create(text))  # type: ignore[arg-type]
    except OSError as error:
        raise ValueError(f"Cannot read the settings file {str(path)!r}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ValueError(f"Cannot read the settings file {str(path)!r}: save it as UTF-8.") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, RecursionError) as error:
        raise ValueError(f"In the settings file {str(path)!r}: {error}") from None


def nearest(word: str, valid: Iterable[str]) -> str:
    valid = list(valid)
    close = difflib.get_close_matches(word, valid, n=1, cutoff=0.5)
    return (f"Did you mean {close[0]!r}? " if close else "") + f"Valid: {', '.join(valid)}."


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == AUTO


def _choice(name: str, value: object, choices: Iterable[str]) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise ValueError(f"{name} cannot be {value!r}. {nearest(word, choices)}")
    return word


def _size(name: str, value: object) -> int | str:
    if _is_auto(value):
        return AUTO
    try:
        size = parse_size(str(value))
    except ValueError:
        raise ValueError(f"{name} must be 'auto' or a size such as '10GB' or '9.5 GiB', but got {value!r}.") from None
    if size < _SMALLEST_BUDGET:
        raise ValueError(f"{name}={value!r} is only {size} bytes. Give a size with its unit, such as '10GB'.")
    return size


def _count(name: str, value: object) -> int | str:
    if _is_auto(value):
        return AUTO
    if not str(value).strip().isdecimal():
        raise ValueError(f"{name} must be 'auto' or a whole number from 0 up, but got {value!r}.")
    return int(str(value))


def _folder(value: object) -> str | None:
    if value is None or (isinstance(value, str) and value.strip().lower() in ("", "none")):
        return None
    if not isinstance(value, str | os.PathLike) or "://" in str(value) or "\0" in str(value):
        raise ValueError(f"disk must be a folder on this machine, but got {value!r}.")
    return os.path.expanduser(os.fspath(value))


def _patterns(value: object) -> list[str] | str:
    items = value.split(",") if isinstance(value, str) else [value] if isinstance(value, type) else value
    if isinstance(items, list | tuple | set | frozenset | ListConfig):
        names = [item.__name__ if isinstance(item, type) else item for item in items]
        if len(names) == 1 and _is_auto(names[0]):
            return AUTO
        if all(isinstance(name, str) for name in names) and (names := [n.strip() for n in names if n.strip()]):
            return names
    raise ValueError(
        f"blocks must be 'auto', or class names or module paths such as ['model.layers.*'], but got {value!r}."
    )
