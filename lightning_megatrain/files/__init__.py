"""Reading and writing safetensors and checkpoints."""
