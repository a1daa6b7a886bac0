"""Host memory, and the link that joins it to the device."""
