"""Tiny Transformers models with padded batches, built from configs alone."""

import torch
import transformers as T
from harness import Task

VOCABULARY, BATCH, LENGTH = 96, 3, 12
SIZES = dict(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=3,
    num_attention_heads=4,
    pad_token_id=0,
)
DECODER = SIZES | dict(
    num_key_value_heads=2, attention_dropout=0.1, tie_word_embeddings=True, bos_token_id=1, eos_token_id=2
)


class ModelTask(Task):
    def loss(self, batch):
        return self.net(**batch).loss


def text(count=4, batch=BATCH, length=LENGTH, vocabulary=VOCABULARY, padded=True):
    batches = []
    for _ in range(count):
        tokens, mask = torch.randint(3, vocabulary, (batch, length)), torch.ones(batch, length, dtype=torch.long)
        mask[0, -3:] = 0
        labels = tokens.masked_fill(mask == 0, -100)
        batches.append(dict(input_ids=tokens, labels=labels) | (dict(attention_mask=mask) if padded else {}))
    return batches


def images(count=4, size=16):
    return [
        dict(pixel_values=torch.randn(BATCH, 3, size, size), labels=torch.randint(2, (BATCH,))) for _ in range(count)
    ]


def llama(**options):
    return T.LlamaForCausalLM(T.LlamaConfig(**DECODER | options))


def gpt2():
    sizes = dict(n_embd=32, n_layer=3, n_head=4, n_positions=32, bos_token_id=1, eos_token_id=2)
    return T.GPT2LMHeadModel(T.GPT2Config(vocab_size=VOCABULARY, **sizes))


def mixtral(**options):
    config = T.MixtralConfig(
        **DECODER, num_local_experts=4, output_router_logits=True, router_jitter_noise=0.01, **options
    )
    return T.MixtralForCausalLM(config)


def t5():
    sizes = dict(d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, decoder_start_token_id=0)
    return T.T5ForConditionalGeneration(T.T5Config(vocab_size=VOCABULARY, **sizes))


def bert():
    return T.BertForMaskedLM(T.BertConfig(**SIZES, max_position_embeddings=32))


def vit():
    return T.ViTForImageClassification(T.ViTConfig(**SIZES, image_size=16, patch_size=4, hidden_dropout_prob=0.1))


def resnet():
    config = T.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 3], layer_type="basic")
    return T.ResNetForImageClassification(config)


CORE = {
    "llama": (llama, text),
    "gpt2": (gpt2, text),
    "mixtral": (mixtral, text),
    "t5": (t5, text),
    "bert": (bert, text),
    "vit": (vit, images),
    "resnet": (resnet, images),
}
