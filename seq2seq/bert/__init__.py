"""BERT's weights, tasks and use. The model is in `seq2seq.models.bert`."""
