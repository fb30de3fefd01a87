"""The equations of motion, each stated for both engines."""
