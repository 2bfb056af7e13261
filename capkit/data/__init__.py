"""Caption files, photos, feature stores and the vocabulary. Nothing here imports torch."""
