"""Ways to compute `attend`. `plain` has the equations, and `choosing` picks among the rest."""
