"""Everything around the networks: data, training, evaluation, tracking and the command line."""
