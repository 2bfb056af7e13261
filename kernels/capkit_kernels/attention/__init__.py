"""Attention for a few beams per photo: over a cache through a table of ancestors, and over shared memory."""
