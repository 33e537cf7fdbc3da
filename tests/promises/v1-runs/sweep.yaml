config: vae/version_0/config.yaml
folder: sweep
seeds: [1]
slots: 1
