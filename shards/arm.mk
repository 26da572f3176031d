# Files that compute in float16, in the Arm64 build of LiteRT under qemu.
SHARDS += arm

.venv-arm/python:
	bash scripts/arm_litert.sh .venv-arm

shard-arm: $(VENV)/installed .venv-arm/python
	$(PYTEST) -m "full(shard='arm')"
