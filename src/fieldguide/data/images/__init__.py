"""Decodes images, and caches their pixels."""
