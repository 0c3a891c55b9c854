# For `snakemake --sdm conda`. Jobs import sca itself from the installation that runs Snakemake.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - filelock>=3.30
  - jinja2>=3.1
  - joblib>=1.4
  - matplotlib-base>=3.10
  - numba>=0.61.2
  - numpy>=2.2
  - pandas>=2.2.2
  - psutil>=6
  - pyarrow>=16
  - pydantic>=2.10
  - pytorch>=2.11
  - ruamel.yaml>=0.18
  - safetensors>=0.4
  - scikit-learn>=1.5
  - scipy>=1.13
  - seaborn-base>=0.13.2
  - tqdm>=4.66
