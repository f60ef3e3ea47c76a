"""A run's folder: checkpoints, their retention, scores and advice."""
