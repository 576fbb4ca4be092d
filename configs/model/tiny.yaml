# @package _global_
# 0.1M parameters on bytes, for tests and demos.
model:
  dim: 64
  layers: 2
  heads: 4
  kv_heads: 2
  ffn_dim: 192
