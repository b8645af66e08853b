"""Reading and sampling point clouds."""
