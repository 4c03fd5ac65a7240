from spacebox.cli.main import main

main()
