# @package _global_
# The shape of Llama 3 70B.
model:
  dim: 8192
  layers: 80
  heads: 64
  kv_heads: 8
  ffn_dim: 28672
  vocab_size: 128256
optimizer:
  lr: 1.5e-4
