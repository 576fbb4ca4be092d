# Hosts of eight H100s. NVLink ends at the host, so each is a rack.
gpus_per_host: 8
hosts_per_rack: 1
spare_hosts: 0
reserve: 0.02
