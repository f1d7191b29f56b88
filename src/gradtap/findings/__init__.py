"""What gradtap has found and what it has left out, and how those are printed."""
