"""`make bench-gpu`: steps, rounds and transfers, with random weights at Qwen3-8B's shape.

It downloads nothing, and needs only torch, Triton, NumPy, gRPC, protobuf, safetensors and psutil.
"""
