"""Wide tensors that are computed a few rows at a time: logits, and the inside of a block that would not fit."""
