"""The GPUs and their driver: NVML, the driver root, sysfs and the container toolkit."""
