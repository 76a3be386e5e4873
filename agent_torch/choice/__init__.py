"""What runs: compatibility rules, ranking and the reasons for a refusal. Nothing here fetches or prints."""
