"""Architectures of many families, from tiny configs. No block of any may fall back from recompute."""

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from architectures import BATCH, DECODER, SIZES, VOCABULARY, ModelTask, images, text
from harness import Task, both_ways, sgd

MOE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
SEQ2SEQ = dict(
    vocab_size=VOCABULARY, d_model=32, pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1
)
BART = SEQ2SEQ | {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in dict(layers=2, attention_heads=4, ffn_dim=64).items()
}
VISION = dict(
    hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, image_size=16, patch_size=4
)

CAUSAL = {
    "mistral": DECODER | dict(sliding_window=6),
    "qwen2": DECODER,
    "qwen3_moe": DECODER | MOE | dict(head_dim=8),
    "gemma2": DECODER | dict(head_dim=8, sliding_window=6),
    "phi3": DECODER,
    "olmo2": DECODER,
    "cohere": DECODER,
    "gpt_neox": SIZES,
    "gptj": SIZES | dict(rotary_dim=4),
    "gpt_bigcode": SIZES,
    "opt": SIZES | dict(ffn_dim=64, word_embed_proj_dim=16, layerdrop=0.3),
    "bloom": SIZES,
    "falcon": SIZES,
    "gpt_oss": DECODER | dict(head_dim=8, num_local_experts=4, num_experts_per_tok=2, sliding_window=6),
    "deepseek_v3": DECODER
    | dict(
        num_key_value_heads=4,
        n_routed_experts=4,
        num_experts_per_tok=2,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=1,
    )
    | dict(
        moe_intermediate_size=16, kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=8
    ),
    "mamba": dict(vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2, state_size=4),
    "lfm2": DECODER | dict(layer_types=["conv", "full_attention", "conv"]),
    "rwkv": dict(vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2, context_length=16),
}
MASKED = {
    "roberta": SIZES,
    "albert": SIZES | dict(embedding_size=16),
    "deberta-v2": SIZES | dict(relative_attention=True, pos_att_type=["c2p", "p2c"]),
    "distilbert": SIZES | dict(hidden_dim=64),
    "modernbert": SIZES | dict(bos_token_id=1, eos_token_id=2, cls_token_id=1, sep_token_id=2),
}
ENCODER_DECODER = {
    "bart": BART | dict(encoder_layerdrop=0.3),
    "switch_transformers": SEQ2SEQ
    | dict(d_kv=8, d_ff=64, num_layers=2, num_decoder_layers=2, num_heads=4, num_experts=4)
    | dict(num_sparse_encoder_layers=1, num_sparse_decoder_layers=1),
}
IMAGE = {
    "swin": dict(image_size=16, patch_size=2, embed_dim=8, depths=[2, 2], num_heads=[2, 2], window_size=4),
    "convnext": dict(num_stages=2, hidden_sizes=[8, 16], depths=[2, 2], drop_path_rate=0.2),
    "dinov2": VISION,
    "mobilenet_v2": dict(depth_multiplier=0.25, output_stride=8),
}


def from_config(auto, kind, options, batches):
    return lambda: ModelTask(auto.from_config(T.AutoConfig.for_model(kind, **options)), batches())


def whisper():
    config = T.WhisperConfig(**BART, num_mel_bins=8, max_source_positions=10, max_target_positions=16)
    batches = [dict(input_features=torch.randn(BATCH, 8, 20), labels=batch["labels"]) for batch in text(2)]
    return ModelTask(T.WhisperForConditionalGeneration(config), batches)


def wav2vec2():
    convolutions = dict(conv_dim=[8, 8], conv_stride=[4, 4], conv_kernel=[8, 8], num_conv_pos_embedding_groups=2)
    config = T.Wav2Vec2Config(**SIZES, **convolutions, num_conv_pos_embeddings=8, mask_time_prob=0.0)
    batches = [dict(input_values=torch.randn(BATCH, 400), labels=torch.randint(2, (BATCH,))) for _ in range(2)]
    return ModelTask(T.Wav2Vec2ForSequenceClassification(config), batches)


def clip():
    model = T.CLIPModel(T.CLIPConfig(text_config=SIZES | dict(bos_token_id=1, eos_token_id=2), vision_config=VISION))
    pairs = zip(text(2), images(2), strict=True)
    return ModelTask(
        model, [dict(input_ids=t["input_ids"], pixel_values=i["pixel_values"], return_loss=True) for t, i in pairs]
    )


def with_lora(build, **options):
    def adapted():
        import peft

        task = build()
        task.net = peft.get_peft_model(
            task.net, peft.LoraConfig(r=2, lora_dropout=0.1, target_modules="all-linear", **options)
        )
        return task

    return adapted


class Denoising(Task):
    def __init__(self, net, **conditions):
        super().__init__(net, [dict(x=torch.randn(2, 4, 8, 8), **conditions) for _ in range(2)])

    def loss(self, batch):
        x, conditions = batch["x"], {name: value for name, value in batch.items() if name != "x"}
        noise, time = torch.randn_like(x), torch.randint(1000, (len(x),), device=x.device)
        return F.mse_loss(self.net(x + noise, timestep=time, **conditions).sample.float(), noise)


def unet():
    from diffusers import UNet2DConditionModel

    blocks = dict(
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"], up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"]
    )
    sizes = dict(block_out_channels=[16, 32], norm_num_groups=4, cross_attention_dim=16, attention_head_dim=4)
    return Denoising(UNet2DConditionModel(**blocks, **sizes, dropout=0.1), encoder_hidden_states=torch.randn(2, 5, 16))


def dit():
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_attention_heads=2, attention_head_dim=8, num_layers=3, sample_size=8)
    return Denoising(model, class_labels=torch.tensor([3, 7]))


MODELS = {
    kind: from_config(auto, kind, options, batches)
    for auto, family, batches in [
        (T.AutoModelForCausalLM, CAUSAL, lambda: text(2)),
        (T.AutoModelForMaskedLM, MASKED, lambda: text(2)),
        (T.AutoModelForSeq2SeqLM, ENCODER_DECODER, lambda: text(2)),
        (T.AutoModelForImageClassification, IMAGE, lambda: images(2)),
    ]
    for kind, options in family.items()
} | {build.__name__: build for build in (whisper, wav2vec2, clip, unet, dit)}
MODELS |= {f"{kind} with LoRA": with_lora(MODELS[kind]) for kind in ("mistral", "roberta", "bart", "dinov2")}
MODELS["qwen2 with DoRA"] = with_lora(MODELS["qwen2"], use_dora=True)


@pytest.mark.parametrize(
    "where, precision",
    [
        pytest.param("device", "32-true", marks=[pytest.mark.streaming, pytest.mark.thorough]),
        pytest.param("device", "bf16-mixed", marks=pytest.mark.streaming),
        pytest.param("cpu", "32-true", marks=pytest.mark.thorough),
    ],
)
@pytest.mark.parametrize("name", MODELS)
def test_matches_plain_lightning(name, where, precision, caplog):
    def build():
        task = MODELS[name]().train()
        task.optimizer = sgd  # Weights then follow the gradients closely, so the tight tolerance holds in 16 bits too.
        return task

    both_ways(build, where, precision=precision)
    assert "cannot be recomputed" not in caplog.text
