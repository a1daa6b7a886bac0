"""Gets a Transformers model in without holding it twice, and out as a folder that Transformers loads."""

import contextlib
from pathlib import Path
from typing import Any

import torch

from ...engine.loading import load_weights
from ...engine.saving import save_weights
from ...estimates.pretrained import empty_model, first_line, is_causal, library


def check_config(config: Any, name: str) -> None:
    is_masked = any(kind.endswith("ForMaskedLM") for kind in config.architectures or ())
    if not is_causal(config) or is_masked or not getattr(config, "is_decoder", config.model_type != "bert"):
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


def load(name: str, config: Any, lora: int | None) -> Any:
    transformers = library("transformers")
    try:
        model = _mapped(name, config) or _from_pretrained(name, config)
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


def _from_pretrained(name: str, config: Any) -> Any:
    auto, options = (
        library("transformers").AutoModelForCausalLM,
        dict(trust_remote_code=False, output_loading_info=True),
    )
    try:
        model, report = auto.from_pretrained(name, config=config, dtype=torch.float32, **options)
    except library("safetensors").SafetensorError as error:
        raise ValueError(f"a file is cut short or corrupt ({error}).") from None
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"its files lack {missing[0]!r}, which would start from random values.")
    return model


def save(model: Any, tokenizer: Any, folder: Path, dtype: torch.dtype | None) -> None:
    """Adapters are saved by themselves, and then merged."""
    if hasattr(model, "merge_and_unload"):
        model.save_pretrained(folder / "adapter", save_embedding_layers=False)
        model = model.merge_and_unload()
    tokenizer.save_pretrained(folder)
    save_weights(model, folder, dtype=dtype)
