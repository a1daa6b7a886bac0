"""SmolLM2-135M goes in by ``load_weights``, trains, goes out by ``save_weights``, and gives the same logits."""

import tempfile

import harness
import torch
import transformers as T
from architectures import ModelTask, text
from huggingface_hub import snapshot_download

from lightning_megatrain import load_weights, save_weights

if __name__ == "__main__":
    harness.use_device("sim")
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["config.json", "model.safetensors"])
    with torch.device("meta"):
        model = T.AutoModelForCausalLM.from_config(T.AutoConfig.from_pretrained(folder), dtype=torch.float32)
    module = ModelTask(model, text(2, 1, 16, 49152, padded=False))
    load_weights(module, folder)
    tokens, original = (
        module.batches[0]["input_ids"],
        T.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
    )
    with torch.no_grad():
        before = original(tokens).logits
        assert torch.equal(model.eval()(tokens).logits, before)
    harness.make_trainer(True, precision="bf16-mixed").fit(module)
    with tempfile.TemporaryDirectory() as out, torch.no_grad():
        save_weights(module, out, shard_size="200MB")
        loaded, trained = T.AutoModelForCausalLM.from_pretrained(out)(tokens).logits, model(tokens).logits
    print(f"training moved the logits by {(trained - before).abs().max():.3f}")
    print(f"in Transformers they differ by {(loaded - trained).abs().max()}")
    assert torch.equal(loaded, trained) and not torch.equal(trained, before)
