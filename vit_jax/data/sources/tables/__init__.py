"""Tables: from a file to cells, from cells to columns with a role, and from those to examples."""
