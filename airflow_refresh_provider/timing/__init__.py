"""Schedules and pacing. Everything here is pure: the time is an argument."""
