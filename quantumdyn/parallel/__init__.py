"""Sweeps and jobs, on any number of devices and hosts."""
