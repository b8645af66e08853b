"""The shipped recipes, installed as `vit_jax.configs`."""
