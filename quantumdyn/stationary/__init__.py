"""Steady states, correlations and spectra, eigenstates and Floquet modes."""
