from jempower.cli import main

main()
