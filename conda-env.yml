# For a machine with an NVIDIA GPU:
#   conda env create -f conda-env.yml && conda activate knn-xp && pip install .
name: knn-xp
channels:
  - conda-forge
dependencies:
  - python>=3.11
  - pip
  - array-api-compat>=1.12
  - click>=8.2
  - cupy>=14
  - numba>=0.61
  - numpy>=2.1
  - pillow>=11
  - scikit-learn>=1.6
  - threadpoolctl>=3.5
  - tqdm>=4.66
  - pip:
      - chardet>=7.8
