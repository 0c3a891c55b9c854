"""The tables, figures and sections that these tasks share."""
