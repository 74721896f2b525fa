"""How far one model's tensors are from another's, on given inputs."""
