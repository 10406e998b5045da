"""The data that ships inside the package."""
