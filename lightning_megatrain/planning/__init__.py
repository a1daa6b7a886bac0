"""What stays where, and whether it fits."""
