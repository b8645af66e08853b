"""The machine: devices, hosts, the mesh, number types and compiling."""
