"""The devices, and the manager that decides where and when work runs."""
