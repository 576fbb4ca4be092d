# Meta's Catalina: one NVLink domain over two cabinets, with a CPU for each GPU.
gpus_per_host: 2
hosts_per_rack: 36
spare_hosts: 4
reserve: 0.02
