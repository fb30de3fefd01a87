"""The watch: what a solve reads from its states, to tell whether its space is large enough."""
