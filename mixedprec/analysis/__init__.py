"""`explain`, `profile`, `sweep`, `tune`, and how reports are shown."""
