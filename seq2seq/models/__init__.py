"""The encoder-decoders and BERT. Each registers itself with the models of `vit_jax`."""
