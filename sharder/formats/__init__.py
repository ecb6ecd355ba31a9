"""Token files: their names and headers, and conversion to and from other tools' layouts."""
