"""BERT's pretraining, and its fine-tuning on classes or numbers."""
