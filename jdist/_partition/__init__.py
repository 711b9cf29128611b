"""Layer 3: a whole-array program is traced, given layouts, and emitted as one `shard_map`."""
