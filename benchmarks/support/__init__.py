"""Traffic, daemons and tables that several benchmarks use."""
