"""What all families build on: base classes, the registry, and taking over stored weights."""
