"""What a training job checks before it starts, and `tiger doctor`, which reports on it."""
