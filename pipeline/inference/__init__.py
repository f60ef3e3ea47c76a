"""Generates images from a trained model, and exports and imports one."""
