"""The parts that `lookup` and `prediction` are made of."""
