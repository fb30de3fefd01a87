"""Random trajectories: quantum jumps, and diffusion under a measured current."""
