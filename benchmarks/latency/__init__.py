"""The time that a step, a prompt or a recovery takes."""
