"""The analyses of the colour task. Each module has its tables, figures and section."""
