"""CSV, TSV, JSONL and Parquet files, and the labelled texts that they hold."""
