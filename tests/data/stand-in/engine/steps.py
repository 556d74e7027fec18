"""Runs at build time, as a code generator would."""

print([1, 2, 3, 23])
