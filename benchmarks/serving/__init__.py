"""Speed and endurance of real server processes, on loopback (Linux)."""
