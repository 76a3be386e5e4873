"""Source builds against the chosen torch. docs/compiled.md has the rules, and ``build_stage`` the steps."""
