"""Good photos and videos, and the damage that a model is to undo."""
