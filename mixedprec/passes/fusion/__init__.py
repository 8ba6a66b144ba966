"""The post-fusion pass: rounds the fused HLO of one compile, from inside XLA."""
