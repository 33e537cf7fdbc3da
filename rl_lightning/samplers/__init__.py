"""Collecting `[T, B]` blocks of experience, in this process or in workers."""
