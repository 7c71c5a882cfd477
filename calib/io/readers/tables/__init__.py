"""CSV, TSV and Parquet files, of text or of numbers."""
