"""The values that every stage shares."""
