"""The general analyses, and the rendering of tables and figures into one HTML page."""
