"""The model families. Each registers itself, so a new one needs only its file or its folder."""
