"""What config files and flags can say. Nothing here imports torch, so that help is quick."""
