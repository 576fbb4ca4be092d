# One machine, or a few plain hosts with the replicas distributed evenly.
gpus_per_host: null
hosts_per_rack: 1
spare_hosts: 0
reserve: 0
