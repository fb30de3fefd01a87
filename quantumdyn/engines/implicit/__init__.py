"""Implicit methods for stiff generators, in NumPy and SciPy. The native engine calls them."""
