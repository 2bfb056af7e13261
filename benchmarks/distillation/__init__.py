"""Make the adapters of the `siglip2_fast` extractor."""
