"""Which wheels exist: index pages, Google's buckets and the static table."""
