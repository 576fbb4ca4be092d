# Meta's Clemente.
gpus_per_host: 4
hosts_per_rack: 18
spare_hosts: 2
reserve: 0.02
