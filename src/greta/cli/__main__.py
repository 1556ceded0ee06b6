from greta.cli import main

main()
