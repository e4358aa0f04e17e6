"""A recipe or a layer from a run's own description: a configuration, a launch script, or TE's arguments."""
