"""Load a saved model, and generate text with it."""
