"""What every op is built on: its protocol, its primitive, its tag, its fit and its timing."""
