from shunter.launch.cli import main

main()
