"""Everything that calls the driver: finding devices, building, memory, queues and waiting."""
