"""How the ranks share a network. The step knows a back end only as a `Learner`."""
