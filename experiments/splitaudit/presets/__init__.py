"""The papers' tables and figures. Each TOML file here but scales.toml is a sweep with a [preset] table."""
