"""The guard: it compares each batch with honest traffic before the server answers. docs/defences.md explains it."""
