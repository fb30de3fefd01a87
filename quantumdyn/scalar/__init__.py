"""A user's function as a flat program, with its bounds and its switches. It knows no time loop."""
