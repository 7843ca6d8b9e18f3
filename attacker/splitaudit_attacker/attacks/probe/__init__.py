"""Probe-ME. docs/probe.md explains the method."""
