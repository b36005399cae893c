"""The program IR, the event engine and the machines that run it. Internal."""
