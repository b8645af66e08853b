"""The folders of transformers' `save_pretrained`. Neither it nor torch is imported."""
