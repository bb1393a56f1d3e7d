"""Finds images and their labels in directories, label files and archives."""
