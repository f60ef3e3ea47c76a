"""How the ranks share a network. The step knows a backend only as a `Learner`."""
