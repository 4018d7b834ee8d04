"""Run settings (the organiser's, signed) and peer settings (the volunteer's). Imports no torch."""
