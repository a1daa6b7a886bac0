"""Whether a model will fit and how long it will take, from its shape alone."""
