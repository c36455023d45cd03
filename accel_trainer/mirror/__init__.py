"""Copies of a run's checkpoints at an fsspec URL, for machines whose disk goes away with them."""
