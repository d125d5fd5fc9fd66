"""Averaging a step's gradients while its backward passes run."""
