"""The analyses that apply to every task. Each module has its tables, figures and section."""
