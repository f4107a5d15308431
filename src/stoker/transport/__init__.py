"""How bytes get between an engine, an agent, a supervisor and a worker. `protocol` defines what they say."""
