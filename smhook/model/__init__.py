"""Users' pickles name `smhook.model.mode.Mode`, so that stays here. The rest is in `values`."""
