"""Vocabularies, which turn text into ids."""
