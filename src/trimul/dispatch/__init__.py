"""From a call to its plan: the checks, the one decision, and the cache of what was built from it."""
