"""The layouts that a data set can have, and a reader for each."""
