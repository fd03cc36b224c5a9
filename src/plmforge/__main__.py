from plmforge.cli.main import main

main()
