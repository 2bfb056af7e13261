"""Log-softmax, top-k and the beam update."""
