"""Streams a module through the device. `docs/how-it-works.md` follows one step through these files."""
