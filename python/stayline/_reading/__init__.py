"""Checkpoints, read with no job."""
