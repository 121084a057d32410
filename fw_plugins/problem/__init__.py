"""What is attacked: the threat, the goal, and the verifier of examples."""
