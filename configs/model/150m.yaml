# @package _global_
# 150M parameters with a vocabulary of 50,000.
model:
  dim: 768
  layers: 12
  heads: 12
  kv_heads: 4
  ffn_dim: 2048
optimizer:
  lr: 6.0e-4
