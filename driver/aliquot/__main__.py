from aliquot.cli.main import main

main()
