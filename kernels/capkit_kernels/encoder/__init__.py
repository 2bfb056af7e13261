"""The encoder's work between its matrix products, and the keys and values that it leaves for the decoder."""
