"""Readers, tokenisers, the shard store, streams, mixing and curricula."""
