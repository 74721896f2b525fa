from benchmarks.kernels.products import main

main()
