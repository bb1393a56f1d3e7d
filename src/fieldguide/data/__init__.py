"""From files to batches: discovery, decoding, caching, duplicates, splitting and batching."""
