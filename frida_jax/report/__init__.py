"""Metrics, tables, figures and the HTML page, all computed from a result directory."""
