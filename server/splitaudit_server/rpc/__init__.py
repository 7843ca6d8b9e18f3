"""From the network to the model's thread. validation.py checks a request alone, client_state.py checks its order."""
