"""Plans as tables, and plans and recorded steps as HTML with inline SVG or Perfetto traces."""
