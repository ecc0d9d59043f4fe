# GPU 0 is on the kernel tier. GPU 1 lacks persistence mode, which puts it on the mps tier.
base: l4x2
gpus: [{}, {persistence: false}]
