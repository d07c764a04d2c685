"""All that depends on the operating system. This is Linux, on x86-64 or 64-bit Arm."""
