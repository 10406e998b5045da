"""From a config to a model that is placed on its IPUs, at its precision."""
