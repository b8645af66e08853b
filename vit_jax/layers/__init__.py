"""The building blocks that every model is composed from."""
