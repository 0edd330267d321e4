from gaitformer.cli.main import main

raise SystemExit(main())
