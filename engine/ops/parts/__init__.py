"""The parts that operators and the nodes of models are lowered with."""
