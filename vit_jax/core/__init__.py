"""What every other room needs: errors, the log, names for arrays, registries and typed fields."""
