"""Tables and plots of a plan. Imports no framework."""
