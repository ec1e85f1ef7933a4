"""What to launch, decided in plain Python: specs, buffers, tilings and the facts of a device."""
