# @package _global_
# The shape of Llama 3 8B.
model:
  dim: 4096
  layers: 32
  heads: 32
  kv_heads: 8
  ffn_dim: 14336
  vocab_size: 128256
optimizer:
  lr: 3.0e-4
