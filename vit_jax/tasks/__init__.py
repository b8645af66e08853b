"""The built-in tasks. Each registers itself, so a new one needs only its folder and a recipe."""
