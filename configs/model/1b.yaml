# @package _global_
# The shape of Llama 3.2 1B, with an untied output layer.
model:
  dim: 2048
  layers: 16
  heads: 32
  kv_heads: 8
  ffn_dim: 8192
  vocab_size: 128256
optimizer:
  lr: 4.0e-4
