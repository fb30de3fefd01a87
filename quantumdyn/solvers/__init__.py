"""What every solver shares: its arguments, the way to an engine, and its result."""
