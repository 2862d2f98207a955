"""Plain torch: the reference for the other kernels, and their fallback."""
