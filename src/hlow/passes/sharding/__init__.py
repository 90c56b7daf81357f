"""Passes for a program that runs on several devices."""
