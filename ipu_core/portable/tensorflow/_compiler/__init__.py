"""Traces a device program once, and builds it again with the IPU's arithmetic and with its replicas in step."""
