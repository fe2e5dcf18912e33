"""What `adaprompt gpu-report` runs: checks of a GPU against the CPU, and its throughput."""
