"""The tokenizer and the scores."""
