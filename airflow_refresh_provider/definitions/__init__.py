"""SQL text to frozen ``Pipeline`` values."""
