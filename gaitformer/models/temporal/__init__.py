"""Temporal modules aggregate features [N, P, T, C] over time, into [N, P, K, C]."""
