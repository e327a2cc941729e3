from jedic.cli import main

main()
