"""The check of a rotating-wave approximation, once the times and the states are known."""
