"""A module for each command that is neither building nor loading."""
