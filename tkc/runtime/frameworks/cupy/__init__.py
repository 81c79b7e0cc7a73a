"""CuPy's arrays and CUDA graphs."""
