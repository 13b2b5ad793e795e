"""Compiled code for the CPU, and how linear layers reach it."""
