"""Terminal output: text, tables, charts, live progress and run summaries."""
