"""The settings model: declarations, conversion from untyped values, and parsers for the URIs in settings."""
