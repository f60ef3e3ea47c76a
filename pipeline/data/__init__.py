"""Sources to shards to batches."""
