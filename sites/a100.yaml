# A typical cluster of A100 SXM nodes, with Selene's 25 GB/s a GPU (Calculon's system file).
# Copy this file and put in your own figures; docs/sites.md explains the keys.
format: 1
name: A100 cluster
device: A100
ranks_per_node: 8
network: 200
time_limit: 24h
host_watts: 1500
write_rate: 2
startup: 5m
unconfirmed: [time_limit, host_watts, write_rate, startup]

sbatch: ["--gpus-per-node={ranks}"]
