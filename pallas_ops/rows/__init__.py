"""Ops that move rows around an encoder: look-ups, per-sequence additions and features."""
