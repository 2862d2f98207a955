"""Layers and kernels that the verifier and the drafter share."""
