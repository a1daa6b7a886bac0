"""Transformers' configs and empty models. The library is optional, and slow to import."""

import importlib
import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

_LARGEST_CONFIG = 2**24
_MOST_LAYERS = 2000


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise ImportError(f"This needs {name}. Run: pip install 'lightning-megatrain[transformers]'") from None


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def config_of(model: Any) -> Any:
    """From a name on the Hub, a folder, a JSON file or a config. No code that comes with a model is run."""
    transformers = library("transformers")
    if isinstance(model, transformers.PreTrainedConfig):
        return model
    if not isinstance(model, str | os.PathLike) or not str(model).strip():
        raise ValueError(f"The model must be a Hugging Face name, a folder or a config, but got {model!r}.")
    path = Path(model).expanduser()
    if not os.path.exists(path) and (path.is_absolute() or str(model).startswith(".") or len(path.parts) > 2):
        raise ValueError(f"Cannot read the model {str(model)!r}. It is no folder here.")
    try:
        if not os.path.exists(path):
            return transformers.AutoConfig.from_pretrained(str(model), trust_remote_code=False)
        settings = _read(path / "config.json" if path.is_dir() else path)
        if settings.get("model_type") not in transformers.CONFIG_MAPPING:
            raise ValueError(f"this version of Transformers has no model_type {settings.get('model_type')!r}.")
        return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    except Exception as error:  # The Hub's client and each config raise kinds of their own.
        where = "" if os.path.exists(path) else "It is no folder here, and the Hugging Face Hub says: "
        raise ValueError(f"Cannot read the model {str(model)!r}. {where}{first_line(error)}") from None


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file() or path.stat().st_size > _LARGEST_CONFIG:
        raise ValueError(f"{str(path)!r} is missing, or too large to be a config.")
    settings = json.loads(path.read_bytes())
    if not isinstance(settings, dict):
        raise ValueError("Its config is no JSON object.")
    return settings


def is_causal(config: Any) -> bool:
    return type(config) in library("transformers").MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder


def empty_model(config: Any) -> nn.Module:
    """In fp32, on the meta device."""
    transformers = library("transformers")
    if (layers := getattr(config.get_text_config(), "num_hidden_layers", None) or 0) > _MOST_LAYERS:
        raise ValueError(f"The config has {layers:,} layers, and the limit is {_MOST_LAYERS:,}.")
    is_pair = config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    kind = "AutoModelForCausalLM" if is_causal(config) else "AutoModelForSeq2SeqLM" if is_pair else "AutoModel"
    try:
        with torch.device("meta"):
            return getattr(transformers, kind).from_config(config, dtype=torch.float32, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"Transformers cannot build this {config.model_type} model: {first_line(error)}") from None
