"""Turns a checkpoint of OpenGait into a run."""
