"""The tasks on text. Each registers itself when its recipes import it."""
