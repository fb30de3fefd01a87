site_name: quantumdyn
site_description: Differentiable quantum dynamics on JAX, with a known error
site_dir: build/site
# Links name their files, so the site also opens from a folder, with no server.
use_directory_urls: false
watch: [README.md, CONTRIBUTING.md, quantumdyn]
extra_css: [style.css]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections, navigation.tabs, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.arithmatex:
      generic: true
      inline_syntax: [dollar]
      block_syntax: [dollar]
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

hooks: [docs/hooks/repository.py, docs/hooks/equations.py, docs/hooks/pictures.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # In this order, since the second edits the constructors that the first adds.
            extensions: [dataclasses, docs/api/signatures.py]
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Home: index.md
  - Start:
      - In ten minutes: start.md
      - Setup: setup.md
      - Coming from QuTiP or dynamiqs: migrating.md
      - Conventions: conventions.md
  - Tasks:
      - A chevron sweep: tasks/chevron.md
      - Dispersive readout: tasks/readout.md
      - A flux-tuned CZ: tasks/cz.md
      - A cat's bit-flip time: tasks/cat.md
      - A noise average: tasks/noise.md
      - A robust pulse: tasks/robust.md
      - A batch job: tasks/job.md
  - Topics:
      - Models:
          - Operators and states: operators.md
          - Signals and frames: signals.md
          - Devices and dressed states: devices.md
      - Dynamics:
          - Solving: solving.md
          - Open systems: open.md
          - Trajectories: trajectories.md
          - Periodic drives: periodic.md
          - Stiff master equations: stiff.md
          - Superoperators and channels: superoperators.md
      - Baths and noise:
          - Baths: baths.md
          - Weakly coupled baths: redfield.md
          - The hierarchical equations: heom.md
          - Classical noise: noise.md
      - Large systems:
          - Many-body and sparse systems: many-body.md
          - Long chains: mps.md
          - Wave packets on grids: grids.md
          - Circuits: circuits.md
          - OpenQASM: qasm.md
      - Sweeps and optimisation:
          - Sweeps: sweeps.md
          - Derivatives: derivatives.md
          - Pulse optimisation and fitting: control.md
          - Plots: plots.md
      - Accuracy:
          - Accuracy and failure: accuracy.md
          - Precision and verification: verification.md
          - Limits: limits.md
      - Speed:
          - The two engines: engines.md
          - Many devices and batch jobs: scaling.md
          - Predicting time and memory: performance.md
          - Benchmarks: benchmarks.md
  - Reference:
      - api/index.md
      - Operators: api/operators.md
      - States and measures: api/states.md
      - Solvers: api/solvers.md
      - Sweeps and jobs: api/sweeps.md
      - Precision and errors: api/errors.md
      - qd.signals: api/signals.md
      - qd.models: api/models.md
      - qd.baths: api/baths.md
      - qd.noise: api/noise.md
      - qd.methods: api/methods.md
      - qd.results: api/results.md
      - qd.channels: api/channels.md
      - qd.grid: api/grid.md
      - qd.mps: api/mps.md
      - qd.control: api/control.md
      - qd.circuits: api/circuits.md
      - qd.circuits.gates: api/gates.md
      - qd.verify: api/verify.md
      - qd.performance: api/performance.md
      - qd.plot: api/plot.md
  - Contributing:
      - contributing.md
      - Architecture: architecture.md
