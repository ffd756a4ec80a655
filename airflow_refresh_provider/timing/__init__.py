"""Cron, durations, schedules and pacing. The time is always an argument."""
