"""Empowerment over many states: grids, chunks, labelled results and their files."""
