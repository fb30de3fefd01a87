"""The equations of a system that is coupled to baths."""
