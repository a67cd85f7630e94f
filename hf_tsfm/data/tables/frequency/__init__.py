"""Frequencies, their calendars, and frequency detection."""
