"""The bus: its actors, its TCP server, its start-up, and its clients. Only `ray_engine` imports Ray."""
