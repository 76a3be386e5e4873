"""What exists: index pages, the XLA bucket, the static table, caches and downloads."""
