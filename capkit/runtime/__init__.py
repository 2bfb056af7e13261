"""The ways to run a captioner, behind the interface in `base`."""
