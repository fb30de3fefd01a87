"""Sparse linear algebra in NumPy and SciPy, which compiles nothing.

Importing SciPy's solvers takes a tenth of a second, so these modules load on first use.
"""
