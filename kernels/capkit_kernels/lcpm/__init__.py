"""The local branch of an LREM encoder layer."""
