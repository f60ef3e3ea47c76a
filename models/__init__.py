"""The networks and their losses: plain PyTorch, with no I/O and no ranks."""
