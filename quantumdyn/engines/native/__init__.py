"""The Python side of the C++ engine in `native/`, which runs on a CPU with nothing to compile."""
