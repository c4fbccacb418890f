"""Data parallelism: replicas of a pipeline, which each take a shard of one batch."""
