"""Rewrite rules, a file for each kind of node."""
