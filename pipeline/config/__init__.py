"""The settings of a run: their schema, the recipes that set them, and the table of metrics."""
