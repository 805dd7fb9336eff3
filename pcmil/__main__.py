from pcmil.cli.main import main

main()
