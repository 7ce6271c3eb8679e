"""Stop strings, found on the device."""
