"""The elemental emitter and the math library, shared by every back end."""
