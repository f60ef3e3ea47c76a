"""Scores for checkpoints."""
