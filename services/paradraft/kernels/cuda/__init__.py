"""The torch backend with fused attention and CUDA graphs. It needs Triton."""
