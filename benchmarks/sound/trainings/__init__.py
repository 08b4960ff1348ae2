"""Each function here is one training, and ends by asserting that it learnt."""
