"""Turns a request into a plan, and carries plans out."""
