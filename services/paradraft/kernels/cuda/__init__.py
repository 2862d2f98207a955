"""The torch backend with fused kernels and CUDA graphs. It needs Triton."""
