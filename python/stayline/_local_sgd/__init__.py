"""The syncs of replicas that train by themselves in between."""
