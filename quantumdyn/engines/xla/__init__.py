"""The engine in JAX: one time loop, its step control, and its derivatives."""
