# HSDP on two machines with eight GPUs each: the model is sharded within a machine, and replicated across them.
# Run the same command on both, with --machine_rank and --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 2
num_processes: 16 # over all machines
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
parallelism_config:
  # Their product must be num_processes.
  parallelism_config_dp_replicate_size: 2
  parallelism_config_dp_shard_size: 8
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP # see fsdp2.yaml
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
  fsdp_cpu_ram_efficient_loading: false
  fsdp_activation_checkpointing: false
  fsdp_state_dict_type: SHARDED_STATE_DICT
