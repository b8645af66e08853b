"""Several tasks at once, whose models share some of their parts."""
