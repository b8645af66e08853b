"""From a loss to an update: gradients, optimizers, schedules and frozen parameters."""
