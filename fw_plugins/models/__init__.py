"""The user's model behind one call."""
