"""PyTorch's collectives as the library's operations."""
