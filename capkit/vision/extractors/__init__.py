"""Each extractor as a torch module, from uint8 pixels to features."""
