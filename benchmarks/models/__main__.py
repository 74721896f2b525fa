from benchmarks.models.compare import main

main()
