"""Loads pretrained networks, builds trained ones, and chooses the fast path."""
