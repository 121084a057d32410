"""What is attacked: the threat, the goal, the model, and the best points found."""
