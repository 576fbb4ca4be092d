# @package _global_
# 0.9M parameters on bytes, for a laptop.
model:
  dim: 128
  layers: 4
  heads: 4
  kv_heads: 2
  ffn_dim: 384
