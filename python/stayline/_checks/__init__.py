"""Errors for the mistakes that would let replicas drift apart in silence."""
