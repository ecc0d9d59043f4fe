"""Proves the limits by CUDA allocations, with no cluster: on a real GPU, or else on simulated ones."""
