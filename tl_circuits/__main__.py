from tl_circuits.cli import main

main()
