from mapdiff.cli import main

main()
