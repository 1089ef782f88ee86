from mapdiff.cli.app import main

main()
