"""Training: recipes, batches, the loop and its checkpoints."""
