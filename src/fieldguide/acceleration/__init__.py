"""The device, the precision, and every speed measure that changes how a module runs."""
