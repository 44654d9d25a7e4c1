from shunter.launch.cli.main import main

main()
