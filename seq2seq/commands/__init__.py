"""One file for each subcommand that `vit_jax.commands` does not already have."""
