from opdiff.cli.main import main

raise SystemExit(main())
