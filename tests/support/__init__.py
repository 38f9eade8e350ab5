"""Model builders, test doubles and command runners shared by the tests."""
