# A conda environment that was saved on Windows.
name: vision
channels: [pytorch, nvidia]
dependencies:
  - python=3.11
  - pytorch=2.4.0
  - pytorch-cuda=12.1
  - pip:
      - pywin32==306
      - tqdm==4.66.5
