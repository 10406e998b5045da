"""What the commands, the Python API and the jobs of a sweep share. Importing it loads no ML framework."""
