"""The setting ``matmul``: the large products of layers, in 8 bits."""
