"""Token merging in a vision tower. Its reference is `capkit.extractors.token_merging`."""
