"""All that imports Lightning."""
