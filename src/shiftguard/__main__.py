from shiftguard.cli import main

main()
