"""Linear equations of motion with no physics in them, and the choice of an engine for them."""
