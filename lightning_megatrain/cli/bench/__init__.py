"""``megatrain bench``."""
