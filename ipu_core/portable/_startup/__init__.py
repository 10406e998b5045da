"""A folder for PYTHONPATH, whose `sitecustomize` gives each new Python process the stand-ins."""
