"""Data sets whose images are packed into Parquet or tar files."""
