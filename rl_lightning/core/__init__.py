"""Specs, contracts, schedules and seeding: what every other layer agrees on."""
