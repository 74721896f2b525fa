from gemmserve.service.cli import main

main()
