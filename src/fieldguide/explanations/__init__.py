"""LIME and Grad-CAM."""
