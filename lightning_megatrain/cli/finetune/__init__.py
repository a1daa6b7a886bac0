"""``megatrain finetune``."""
