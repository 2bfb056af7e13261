"""Extractors: pixels to tokens."""
