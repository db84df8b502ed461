"""Model specifications, their registry and cache, and the shipped weights."""
