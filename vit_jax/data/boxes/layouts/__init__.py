"""The ways in which labelling tools save boxes. Each file `recognises` one, and `read`s it."""
