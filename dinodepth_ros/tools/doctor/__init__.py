"""Checks a machine's setup, and suggests a fix for each fault."""
