"""Plan a load: what goes where, and how much memory it takes. Nothing here calls llama.cpp."""
