"""`tiger bench`: what this machine does, and what a recipe would take on it."""
