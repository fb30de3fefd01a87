"""Linear equations of motion with no physics in them, and the choice of the engine that solves them."""
