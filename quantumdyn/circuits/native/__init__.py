"""Circuits on the native gate kernels, in native/circuits/."""
