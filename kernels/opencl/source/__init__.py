"""The source in cl/ as Python sees it: paths, tiles, modules and the records that kernels take."""
