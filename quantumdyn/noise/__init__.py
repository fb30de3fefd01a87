"""Classical Gaussian noise."""
