# A typical cluster of H100 SXM nodes, with a DGX H100's 8 x 400 Gb/s (stas00/ml-engineering).
# Copy this file and put in your own figures; docs/sites.md explains the keys.
format: 1
name: H100 cluster
device: H100
ranks_per_node: 8
network: 400
time_limit: 24h
host_watts: 2000
write_rate: 2
startup: 5m
unconfirmed: [time_limit, host_watts, write_rate, startup]

sbatch: ["--gpus-per-node={ranks}"]
