"""Episodes of an `AgentEnv`: its calls, their branches, and the endpoint that takes them."""
