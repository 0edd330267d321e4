"""The built-in data sets. Each module describes one, exactly as a plugin would."""
