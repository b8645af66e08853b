"""Models that mend or enlarge photos and videos."""
