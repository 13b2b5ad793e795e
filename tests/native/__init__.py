"""Plugins for pytest that run the usual tests on other builds of the C code. See the Makefile."""
