"""`stoker serve`: receives events, runs their workflows on the engine, and reports to GitHub and the web pages."""
