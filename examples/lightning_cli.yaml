model:
  depth: 6
trainer:
  devices: 1
  max_epochs: 1
  strategy:
    class_path: lightning_megatrain.MegaTrainStrategy
    init_args:
      device_memory: 2GB
      blocks: [Residual]
      activations: recompute
