"""Sound trainings, written without sight of the rules, on which false alarms are counted."""
