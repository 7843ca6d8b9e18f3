"""The parts of Probe-ME. docs/probe.md explains the method."""
