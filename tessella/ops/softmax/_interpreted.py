Interpreted = None
