"""Readers for the layouts in which people keep captions. `capkit.data.discovery` chooses among them."""
