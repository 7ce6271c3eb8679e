"""Opens files, data sets and Python objects, and yields their rows as they are stored."""
