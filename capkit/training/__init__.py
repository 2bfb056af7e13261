"""Recipes, objectives, the training loop and the run folder."""
