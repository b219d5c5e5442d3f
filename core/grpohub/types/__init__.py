"""The vocabulary: tasks, messages, model inputs, trajectories and their groups."""
