# What tests the Python package. runtime/torch/run_tests installs it on first use.
channels: [conda-forge]
dependencies:
  - python=3.12
  - pytorch-cpu=2.10.0=cpu_generic*
  - torchvision=0.25.0=cpu*
  - transformers=5.17.0
  - accelerate=1.13.0
  - peft=0.18.1
  - lightning=2.6.6
  - mypy=1.20.0
  - matplotlib-base
  - ninja
  - pip
  - pytest
  - setuptools
