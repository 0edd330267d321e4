"""Plots, the inspection page, and tables that compare results or models."""
