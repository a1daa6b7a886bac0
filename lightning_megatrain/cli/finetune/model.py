"""Gets a Transformers model in without holding it twice, and out as a folder that Transformers loads."""

import contextlib
from pathlib import Path
from typing import Any

import torch

from ...engine.loading import fill, load_weights
from ...engine.saving import save_weights
from ...estimates.pretrained import empty_model, first_line, is_causal, library
from ...memory.sizes import format_size
from ...memory.system import available_host_bytes


def check_config(config: Any, name: str) -> None:
    may_be_masked = type(config) in library("transformers").MODEL_FOR_MASKED_LM_MAPPING
    if not is_causal(config) or (may_be_masked and not getattr(config, "is_decoder", False)):
        raise ValueError(f"{name!r} is a {config.model_type} model, and finetune takes only causal language models.")
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name!r} is quantized. Name the original. With --lora, --preset lean holds that in 4 bits.")


def tokenizer_of(name: str) -> Any:
    auto = library("transformers").AutoTokenizer
    try:
        tokenizer = auto.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The Hub's client and each tokenizer raise kinds of their own.
        raise ValueError(f"Cannot load the tokenizer of {name!r}: {first_line(error)}") from None
    if not tokenizer("a", add_special_tokens=False).input_ids:
        raise ValueError(f"{name!r} has no tokenizer files. Copy them into its folder.")
    return tokenizer


def load(name: str, config: Any, lora: int | None, ranks: int = 1) -> Any:
    transformers = library("transformers")
    try:
        model = _mapped(name, config) or _converted(name, config, ranks)
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"Cannot load the weights of {name!r}: {first_line(error)}") from None
    with contextlib.suppress(OSError, ValueError):  # It has the tokens to stop at.
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    if lora is not None:
        peft = library("peft")
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=lora, lora_alpha=2 * lora, target_modules="all-linear", task_type="CAUSAL_LM")
        )
    return model.train()


def _mapped(name: str, config: Any) -> Any:
    """Its matrices stay in their files until the run packs them. None if Transformers has to convert them."""
    folder = name
    if not Path(name).is_dir():
        folder = library("huggingface_hub").snapshot_download(name, allow_patterns=["model*.safetensors*"])
    model = empty_model(config)
    try:
        load_weights(model, folder)
    except (ValueError, FileNotFoundError):
        return None
    return None if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())) else model


def _converted(name: str, config: Any, copies: int) -> Any:
    """By Transformers, which holds all of it. Where fp32 does not fit, weights stay in their files' 16 bits."""
    model, free = empty_model(config), available_host_bytes()
    count = copies * sum(parameter.numel() for parameter in model.parameters())
    if 2 * count > free:
        raise ValueError(
            f"Transformers converts this kind of model as it loads it, which takes {format_size(2 * count)} of RAM, "
            f"and {format_size(free)} is free. Convert it once on a larger machine, with `save_weights`."
        )
    options = dict(
        dtype=torch.float32 if 6 * count < free else "auto", trust_remote_code=False, output_loading_info=True
    )
    try:
        loaded, report = library("transformers").AutoModelForCausalLM.from_pretrained(name, **options)
    except library("safetensors").SafetensorError as error:
        raise ValueError(f"a file is cut short or corrupt ({error}).") from None
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"its files lack {missing[0]!r}, which would start from random values.")
    if options["dtype"] is torch.float32:
        return loaded
    values = dict([*loaded.named_parameters(remove_duplicate=False), *loaded.named_buffers(remove_duplicate=False)])
    fill(
        model,
        [(tensor, values[key].detach()) for key, tensor in (*model.named_parameters(), *model.named_buffers())],
        name,
    )
    return model


def save(model: Any, tokenizer: Any, folder: Path, dtype: torch.dtype | None) -> None:
    """Adapters are saved by themselves, and then merged."""
    if hasattr(model, "merge_and_unload"):
        model.save_pretrained(folder / "adapter", save_embedding_layers=False)
        model = model.merge_and_unload()
    tokenizer.save_pretrained(folder)
    save_weights(model, folder, dtype=dtype)
