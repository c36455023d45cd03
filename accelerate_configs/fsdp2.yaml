# Several GPUs, each with a shard of the weights, the gradients and the optimizer's state.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  # Shards the layers that the model lists in _no_split_modules, as E1 and transformers' models do.
  # For another model, add fsdp_transformer_layer_cls_to_wrap: YourBlock
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
  fsdp_cpu_ram_efficient_loading: false
  fsdp_activation_checkpointing: false
  fsdp_state_dict_type: SHARDED_STATE_DICT
