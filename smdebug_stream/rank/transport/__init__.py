"""How a process finds the bus and gets its frames there. Blocking sockets and files, no Ray."""
