# Exported folders of pretrained models, and of more architectures from small configs.
SHARDS += folders
