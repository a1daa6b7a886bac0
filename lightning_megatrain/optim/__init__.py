"""The update: the user's optimizer, stepped on the host."""
