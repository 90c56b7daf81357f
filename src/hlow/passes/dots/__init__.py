"""Rewrites of dots and convolutions that suit any target. Each back end's `lower_dots` chooses among them."""
