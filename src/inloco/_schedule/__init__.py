"""Stages (what one kernel computes) and the schedules that turn them into kernel IR."""
