"""What rests on Ray Train's private interfaces. tests/cluster/test_private_apis.py names what moves."""
