"""Reads OpenGait's YAML files as our settings. What we cannot honour is refused by its key's name."""
