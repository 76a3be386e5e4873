"""Source builds against the chosen torch. docs/building.md has the rules, and ``build_stage`` the steps."""
