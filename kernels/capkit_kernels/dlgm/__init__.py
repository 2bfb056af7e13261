"""The dual-level gate of a DMGD decoder layer."""
