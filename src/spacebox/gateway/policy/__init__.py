"""Decides what a guest may reach."""
