"""Loading batches, each sample with random numbers of its own."""
