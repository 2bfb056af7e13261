"""Benchmarks that go beyond `capkit bench`. Run each from the checkout: `python -m benchmarks.NAME`."""
