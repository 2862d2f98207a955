"""Times the engine against llama.cpp on models with published shapes and random weights."""
