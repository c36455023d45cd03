# Two CPU processes on gloo. On a machine that has GPUs, also set ACCELERATE_USE_CPU=true.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU # only selects the torchrun launcher; MULTI_CPU would start one process unless MPI is set up
mixed_precision: "no"
num_machines: 1
num_processes: 2
main_process_port: 29602
