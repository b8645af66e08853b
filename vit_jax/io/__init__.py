"""Files, buckets, text and tables as users hand them in, and results as they are written."""
