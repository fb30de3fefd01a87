"""Thermal baths of oscillators."""
