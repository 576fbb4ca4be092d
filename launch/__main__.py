from everstep.launch.cli import main

main()
