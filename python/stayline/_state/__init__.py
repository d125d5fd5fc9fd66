"""What heals, is saved and is compared: the registered state, and what no state_dict lists."""
