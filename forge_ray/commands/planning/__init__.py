"""The parts of plan.py, and what is printed or stored from a plan."""
