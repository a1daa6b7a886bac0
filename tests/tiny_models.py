"""A tiny causal language model on disk, with a tokenizer of bytes, in place of a download."""

import tokenizers
import torch
import transformers
from architectures import llama

CHAT_TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content | trim }}<end>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def tokenizer(template=None):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    special = dict(eos_token="<end>", extra_special_tokens=["<start>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **special)


def save(folder, template=None, **options):
    torch.manual_seed(0)
    tokenizer(template).save_pretrained(folder)
    llama(vocab_size=258, **options).save_pretrained(folder)
    return folder
