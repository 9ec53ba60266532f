from slipway_build.cli import main

main()
