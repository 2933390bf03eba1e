"""The prompt cache in RAM and on disk, and where context checkpoints go."""
