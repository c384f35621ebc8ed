"""Graphs, schedules and their simulation. Imports no framework."""
