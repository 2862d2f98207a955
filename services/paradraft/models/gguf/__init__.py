"""Models in llama.cpp's format. The gguf package is imported only once a file is opened."""
