"""Mirrors runs into MLflow, registers models and opens the dashboard."""
