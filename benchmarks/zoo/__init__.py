"""Real trainings, healthy or with one planted fault, on which the default rules are measured."""
