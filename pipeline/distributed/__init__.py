"""Ranks, launchers, Ray, the data-parallel backends and CUDA graphs."""
