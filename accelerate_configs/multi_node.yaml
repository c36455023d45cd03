# Two machines with eight GPUs each. Run the same command on both, with --machine_rank and --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 2
num_processes: 16 # over all machines
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
