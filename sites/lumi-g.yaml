# LUMI-G at CSC. Sources: LUMI's user guide (October 2024), its training materials, its AI guide and
# its ReFrame tests (2026). Copy this file to change it; docs/sites.md explains the keys.
format: 1
name: LUMI-G
device: MI250X # a rank gets one GCD
ranks_per_node: 8
cores_per_rank: 7
most_nodes: 2978
network: 100 # four Slingshot-11 cards
billing: 0.5 # a GPU-hour is a module of two GCDs
host_watts: 500
write_rate: 2
startup: 5m
unconfirmed: [host_watts, write_rate, startup]

partitions:
  standard-g: {time_limit: 48h, most_nodes: 1024, most_jobs: 210}
  small-g: {time_limit: 72h, most_nodes: 4, most_jobs: 210, shares_nodes: true}
  dev-g: {time_limit: 3h, most_nodes: 32, most_jobs: 2, shares_nodes: true}
