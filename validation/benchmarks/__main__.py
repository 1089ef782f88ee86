from validation.benchmarks.running import main

main()
