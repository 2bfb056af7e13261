"""Fit the classifier that tells photos from charts, logos and the like, and measure it."""
