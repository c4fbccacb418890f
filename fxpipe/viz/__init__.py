"""Plans and recorded steps as HTML with inline SVG, and as Perfetto traces."""
