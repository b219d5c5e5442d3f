"""Scoring a policy on held-out tasks, and summarising groups as metrics."""
