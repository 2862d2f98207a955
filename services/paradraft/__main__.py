from paradraft.cli.main import main

main()
