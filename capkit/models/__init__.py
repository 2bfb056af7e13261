"""The captioners, each defined once."""
