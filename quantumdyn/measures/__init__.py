"""Numbers and reduced states from states, one at a time or at every saved time of a result.

Each measure works on a `Stack` of states: in NumPy if they are concrete, and otherwise in JAX.
"""
