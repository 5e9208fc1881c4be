"""The server: whom it samples and admits, how it aggregates their updates, and how it applies the aggregate."""
