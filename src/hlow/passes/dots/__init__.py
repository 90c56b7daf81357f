"""Dots and convolutions: which become loops, how the rest are laid out, and what may fuse with them."""
