"""Tensors, modules and optimizers as PyTorch has them. Nothing here knows of a job."""
