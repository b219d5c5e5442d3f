"""Running episodes: choosing tasks, chat to tokens and back, and scoring with the rewards."""
