"""Speed and accuracy beside other attention kernels. Each module is a command."""
